"""The instruction sets that the CPU kernels are built for, and which of them this CPU has."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

TILE_ROWS = 5  # pixels in a register tile


@dataclass(frozen=True)
class InstructionSet:
    """One build of the kernels. They differ only in the dot products and the register tile."""

    name: str
    byte_dot: str  # a key of dot.DOTS, for uint8 by int8
    word_dot: str  # for int16 by int16; empty where that is too slow for Winograd to pay
    lanes: int  # int32 values in a register
    tile_channels: int  # the most output channels at once; narrower tiles step down by 16
    architecture: str = ""  # with `cpu`, empty for a build that targets whatever runs it
    cpu: str = ""
    features: tuple[str, ...] = ()
    sparse_cycles: float = 0  # for four inputs and 64 channels, on Zen 5; 0 never skips zeros

    @property
    def may_saturate(self) -> bool:
        """Whether the byte dot product is exact only on activations that are small enough."""
        return self.byte_dot == "vpmaddubsw"

    @property
    def matmul_columns(self) -> int:
        """The width of a float matrix product's tile."""
        return max(16, 2 * self.lanes)

    @property
    def run_pixels(self) -> int:
        """In a tile of runs: enough sums to cover a multiply's latency."""
        return 8 if self.lanes == 16 else 4

    @property
    def run_channels(self) -> int:
        """The most that such a tile has, where there are registers for two runs."""
        return 32 if self.lanes == 16 else 16

    @property
    def has_exact_byte_dot(self) -> bool:
        """Whether one instruction multiplies any four uint8 by int8, as they lie in memory."""
        return bool(self.word_dot) and not self.may_saturate

    def portable(self) -> "InstructionSet":
        """The same tiles with the dot products spelled out, so that any CPU can test them."""
        dots = ("portable bytes", self.word_dot and "portable words")
        name, tile = f"{self.name}-portable", (self.lanes, self.tile_channels)
        return InstructionSet(name, *dots, *tile, sparse_cycles=self.sparse_cycles)

    def missing_features(self) -> tuple[str, ...]:
        if self.architecture not in ("", host_architecture()):
            return (self.architecture,)
        return tuple(name for name in self.features if name not in host_features())


_X86 = ("x86_64", "x86-64-v3")
_AVX2 = ("avx", "avx2", "fma", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

# Best first. Tiles fill the registers, less those for one row of weights and the temporaries.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("vnni", "vpdpbusd", "vpdpwssd", 16, 64, *_X86, _AVX512, 5.5),
        InstructionSet("avxvnni", "vpdpbusd", "vpdpwssd", 8, 16, *_X86, (*_AVX2, "avxvnni"), 8),
        InstructionSet("avx2", "vpmaddubsw", "vpmaddwd", 8, 16, *_X86, _AVX2, 12),
        InstructionSet("neon", "sdot", "", 4, 16, "aarch64", "generic", ("dotprod",)),
        InstructionSet("scalar", "loops", "", 4, 16),
    )
}


def find(name: str) -> InstructionSet:
    isa = INSTRUCTION_SETS[name.removesuffix("-portable")]
    return isa.portable() if name.endswith("-portable") else isa


def host_architecture() -> str:
    return llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")


@cache
def host_features() -> frozenset[str]:
    if llvm.get_process_triple().startswith("arm64-apple"):
        return frozenset({"dotprod"})  # LLVM lists no features on macOS; every such chip has it
    return frozenset(name for name, usable in llvm.get_host_cpu_features().items() if usable)


def target_machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # On x86 the loader may map code and constants more than 2 GiB apart. On Arm it never does.
    reloc, model = ("static", "large") if triple.startswith("x86_64") else ("pic", "small")
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=3, reloc=reloc, codemodel=model
    )


def target_of(isa: InstructionSet) -> tuple[str, str, str]:
    """LLVM's triple, CPU name and feature list for a build."""
    triple = llvm.get_process_triple()
    if isa.architecture not in ("", host_architecture()):
        triple = f"{isa.architecture}-unknown-linux-gnu"
    features = list(isa.features or sorted(host_features()))
    version = llvm.llvm_version_info[0]
    if isa.word_dot == "vpdpwssd" and version >= 19:
        features.append("fast-dpwssd")  # or LLVM splits it into a multiply and an add
    if "avx512f" in isa.features and 18 <= version < 22:
        features.append("evex512")  # until then, the 512-bit registers were a feature of their own
    return triple, isa.cpu or "generic", ",".join(f"+{name}" for name in features)
