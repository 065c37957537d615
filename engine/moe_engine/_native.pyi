# Built from engine/csrc; bindings.cpp lists what it has.
from typing import Any

def __getattr__(name: str) -> Any: ...
