"""The vector CPU back end."""

from cugemm.runtime.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
