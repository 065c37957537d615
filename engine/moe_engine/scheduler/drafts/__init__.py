"""Speculative decoding: tokens that are looked up or guessed, and checked in one step."""
