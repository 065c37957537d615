from tests.engine.backends import backend, gpu_backend, kernel_backend, tuned_backend

__all__ = ["backend", "gpu_backend", "kernel_backend", "tuned_backend"]
