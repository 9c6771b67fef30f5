"""What choosing and compiling kernels needs to know about a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 75 for sm_75
    multiprocessors: int
    clock_mhz: int
    shared_bytes: int  # of one multiprocessor
    resident_threads: int  # of one multiprocessor


T4 = Gpu("Tesla T4", 75, 40, 1590, 64 * 1024, 1024)
H100 = Gpu("NVIDIA H100", 90, 132, 1980, 228 * 1024, 2048)
