"""The CUDA back end."""

from cugemm.runtime.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
