"""Measurements of speed, memory and agreement. Run them from the repository root."""
