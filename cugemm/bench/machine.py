"""The processor's name, and its energy counters."""

import platform
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_POWERCAP = Path("/sys/class/powercap")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def _counters() -> dict[Path, int]:
    """RAPL's microjoules for each processor package. Usually only root may read them."""
    with suppress(OSError, ValueError):
        zones = _POWERCAP.glob("intel-rapl:*")  # AMD's have this name too
        packages = (zone for zone in zones if (zone / "name").read_text().startswith("package"))
        return {zone: int((zone / "energy_uj").read_text()) for zone in packages}
    return {}


def energy_meter() -> Callable[[], float]:
    """Gives a call that says how many joules the processors have used since now; 0 if unknown."""
    before = _counters()

    def joules() -> float:
        return 1e-6 * sum(
            (count - before[zone]) % int((zone / "max_energy_range_uj").read_text())
            for zone, count in (_counters() if before else {}).items()
        )

    return joules
