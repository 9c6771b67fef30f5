"""What choosing and compiling kernels needs to know about a GPU."""

from dataclasses import dataclass
from enum import IntEnum

from cugemm.plan import round_up


class Engine(IntEnum):
    """The instruction that multiplies."""

    FMA = 0
    DP4A = 1
    M8N8K16 = 2
    M16N8K32 = 3

    @property
    def is_mma(self) -> bool:
        return self >= Engine.M8N8K16

    @property
    def unit_values(self) -> int:
        """How many of its operands fill 16 bytes."""
        return 4 if self == Engine.FMA else 16


# Dense multiply-adds per clock and multiprocessor, by Engine: NVIDIA's stated peaks for the T4,
# A100, RTX 3090, RTX 4090 and H100 over their sizes and clocks. dp4a assumes 64 lanes a clock.
_MACS_PER_CLOCK = {
    75: (64, 256, 1024, 1024),
    80: (64, 256, 2048, 2048),
    86: (128, 256, 1024, 1024),
    89: (128, 256, 1024, 1024),
    90: (128, 256, 4096, 4096),
}


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 75 for sm_75
    multiprocessors: int
    clock_mhz: int
    shared_bytes: int  # of one multiprocessor
    block_shared_bytes: int  # the most that one block may ask for
    resident_threads: int  # of one multiprocessor

    @property
    def has_async_copies(self) -> bool:
        return self.capability >= 80

    def macs_per_clock(self, engine: Engine) -> int:
        """Of one multiprocessor, taken from the nearest generation whose rate is known."""
        nearest = min(_MACS_PER_CLOCK, key=lambda known: abs(known - self.capability))
        return _MACS_PER_CLOCK[nearest][engine]

    def peak_gmacs(self, engine: Engine) -> float | None:
        if self.capability not in _MACS_PER_CLOCK:
            return None
        return self.macs_per_clock(engine) * self.multiprocessors * self.clock_mhz / 1000

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks one multiprocessor holds at once."""
        # Each of four schedulers has 16384 registers, given out eight a thread at a time.
        warps = 4 * (16384 // (32 * round_up(registers, 8)))
        reserved_bytes = 1024 if self.capability >= 80 else 0
        shared_bytes = round_up(shared_bytes, 256) + reserved_bytes
        by_threads = min(32 * warps, self.resident_threads) // threads
        return min(by_threads, self.shared_bytes // max(shared_bytes, 1), 16)


T4 = Gpu("Tesla T4", 75, 40, 1590, 64 * 1024, 64 * 1024, 1024)
H100 = Gpu("NVIDIA H100", 90, 132, 1980, 228 * 1024, 227 * 1024, 2048)
