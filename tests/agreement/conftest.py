from tests.engine.backends import backend

__all__ = ["backend"]
