"""llama.cpp, through the llama-cpp-python package: the peer for speed and for logits."""
