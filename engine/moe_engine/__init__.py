"""Tokens in, tokens out. Everything in this package is internal."""

__all__: list[str] = []
