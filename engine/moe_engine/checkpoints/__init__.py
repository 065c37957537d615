"""What has been read once: shared KV pages and recurrent state, in VRAM, in RAM and on disk."""
