"""The back end that runs on CPU threads, in the C++ of engine/csrc/cpu."""
