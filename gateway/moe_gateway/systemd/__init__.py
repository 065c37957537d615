"""The user unit: writing it, and talking to the manager that runs it."""
