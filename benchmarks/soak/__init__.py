"""Agents and faults against a real daemon, for a bounded time."""
