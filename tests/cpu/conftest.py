import pytest

from cugemm.kernels.cpu.isa import INSTRUCTION_SETS
from tests.cpu.builds import open_build
from tests.small_models import calibration, float_detector, int8_detector  # noqa: F401


# No emulator has VNNI, so those tiles also run with their dot products spelled out.
@pytest.fixture(scope="session", params=[*INSTRUCTION_SETS, "vnni-portable", "avxvnni-portable"])
def backend(request, tmp_path_factory):
    opened = open_build(request.param, tmp_path_factory.mktemp("build"))
    yield opened
    opened.close()
