"""Runs a memory profile for moe-gateway and for llama.cpp, side by side."""
