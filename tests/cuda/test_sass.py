"""What NVRTC makes of the kernels."""

from dataclasses import replace
from importlib import resources

import pytest

from cugemm import DeviceError
from cugemm.kernels.cuda import port_launches, sum_launches
from cugemm.kernels.cuda.gpu import H100, T4, Engine
from cugemm.kernels.cuda.source import Kernel
from cugemm.runtime.cuda.planner import Planner
from cugemm.runtime.lowering import lower
from cugemm.runtime.selftest import CaseBuilder, ConvShape, Ending, every_case
from tests.cuda import checks, sass

pytestmark = pytest.mark.nvrtc
compiler = pytest.importorskip("cugemm.kernels.cuda.compiler", reason="needs the test-cuda extra")

GPUS = {
    75: T4,
    80: replace(H100, capability=80, shared_bytes=164 * 1024, block_shared_bytes=163 * 1024),
    89: replace(H100, capability=89, shared_bytes=100 * 1024, block_shared_bytes=99 * 1024),
    90: H100,
}
GPUS[89] = replace(GPUS[89], multiprocessors=58, resident_threads=1536)


def yolov8n_launches(model, name, gpu):
    plan = lower(model, [(3, 640, 640)], float32=name == "cuda-fp32")
    return Planner.for_kernel(name, gpu).launches(plan, 1)


def assert_fits(launch, capability):
    result = sass.compiled(launch.kernel, capability)
    assert (result.stack_bytes, result.static_shared_bytes) == (0, 0), launch.name
    room = GPUS[capability].resident_blocks(
        launch.kernel.threads, result.registers, launch.shared_bytes
    )
    assert room >= (launch.layout.min_blocks if launch.layout else 1), launch.name
    assert launch.shared_bytes <= GPUS[capability].block_shared_bytes


@pytest.mark.parametrize(
    ("name", "capability"),
    [*(("cuda-int8-mma", capability) for capability in GPUS), ("cuda-int8-fused", 75)],
)
def test_the_kernels_of_yolov8n_do_not_spill(yolov8n, name, capability):
    launches = yolov8n_launches(yolov8n, name, GPUS[capability])
    assert len({launch.kernel for launch in launches}) <= 40  # each adds to the first load
    # sm_80 and sm_89 get the code of sm_90, so a third of its tiles will do.
    for launch in launches[:: 3 if capability in (80, 89) else 1]:
        assert_fits(launch, capability)


@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize("name", ["cuda-int8-mma", "cuda-int8-fused", "cuda-fp32"])
def test_a_main_loop_is_mostly_the_intended_product(yolov8n, name, capability):
    launches = yolov8n_launches(yolov8n, name, GPUS[capability])
    launch = max((e for e in launches if e.layout and e.layout.slices > 1), key=lambda e: e.macs)
    assert_fits(launch, capability)
    engine, lines = launch.layout.shape.engine, sass.listing(launch.kernel, capability)
    loop = sass.main_loop(lines, sass.PRODUCTS[engine])
    limit = {Engine.M8N8K16: 2, Engine.M16N8K32: 5}.get(engine, 1.4)
    assert sass.count(loop, "") < limit * sass.count(loop, sass.PRODUCTS[engine])
    assert sass.count(loop, "LDSM" if engine.is_mma else "LDS")
    assert bool(sass.count(lines, "LDGSTS")) == (capability >= 80)


def test_the_kernels_of_a_t4_stay_m8n8k16_on_an_h100(yolov8n):
    launch = max(yolov8n_launches(yolov8n, "cuda-int8-mma", T4), key=lambda each: each.macs)
    lines = sass.listing(launch.kernel, 90)
    assert sass.count(lines, "IMMA.8816.U8.S8") == sass.count(lines, "IMMA") > 0
    assert not sass.count(lines, "LDGSTS")


def test_the_epilogue_has_no_approximate_or_slow_instruction(yolov8n):
    launches = yolov8n_launches(yolov8n, "cuda-int8-mma", T4)
    flat = next(each for each in launches if each.layout and each.layout.shape.is_flat)
    lines = sass.listing(flat.kernel, 75)
    assert not any(sass.count(lines, name) for name in ("MUFU", "F2I", "DFMA", "DMUL"))
    assert sass.count(lines, "I2IP.U8.S32.SAT")


def test_no_convolution_divides(yolov8n):
    for launch in yolov8n_launches(yolov8n, "cuda-int8-mma", T4)[1:4]:
        assert not sass.count(sass.listing(launch.kernel, 75), "MUFU"), launch.name


@pytest.mark.parametrize(("capability", "batch"), [(75, 4096), (90, 1)])
def test_every_other_kernel_compiles_without_spills(capability, batch):
    """The first and the last kernel of each name. A large batch gives a thread several pixels."""
    pictures = [checks.picture_plan(*each) for each in checks.PICTURE_PLANS]
    own = [*checks.fusion_cases()[-3:], *checks.layer_cases()]
    plans = [*pictures, *(case.plan for case in [*every_case(), *own])]
    planner = Planner.for_kernel("cuda-int8-mma", GPUS[capability])
    launches = [each for plan in plans for each in planner.launches(plan, batch)]
    launches += replace(planner, fuses=False).launches(pictures[1], batch)
    for plan in pictures:
        launches.append(port_launches.letterbox(plan.picture_ingest, 1))
        if plan.is_detector:
            launches.append(port_launches.decode(plan.steps[-1], 1, selects=True))
    named = {}
    for launch in launches:
        if not launch.layout:
            named.setdefault(launch.kernel.name, []).append(launch)
    files = {path.name for path in resources.files(port_launches.__package__).iterdir()}
    compiled = {each[0].kernel.file for each in named.values()}
    assert {name for name in files if name.endswith(".cu")} == compiled | {"conv.cu"}
    for same_name in named.values():
        assert_fits(same_name[0], capability)
        assert_fits(same_name[-1], capability)


def test_a_depthwise_kernel_takes_a_column_of_its_window_at_once():
    builder = CaseBuilder()
    builder.depthwise(ConvShape((56, 56), 96, 96, (3, 3)), builder.source((56, 56), 96), Ending())
    launch = sum_launches.depthwise(builder.steps[-1], 32, T4)
    lines = sass.listing(launch.kernel, 75)
    assert sass.count(lines, "IDP.4A.U8.S8") == 3 * 16  # for 16 values of 9 taps each
    assert not sass.count(lines, "MUFU")


def test_the_cache_is_used_and_survives_damage(monkeypatch, tmp_path):
    monkeypatch.setenv("CUGEMM_CACHE_DIR", str(tmp_path))
    builds, compile_cubin = [], compiler.compile_cubin
    monkeypatch.setattr(compiler, "compile_cubin", lambda *a: builds.append(a) or compile_cubin(*a))
    kernel = Kernel.of("move_pixels")
    cubin = compiler.cubins([kernel, kernel], 75)[kernel]
    assert compiler.cubins([kernel], 75)[kernel] == cubin and len(builds) == 1

    (path,) = tmp_path.glob("cuda/*")
    path.write_bytes(path.read_bytes()[:-100])
    assert compiler.cubins([kernel], 75)[kernel] == cubin and len(builds) == 2
    assert compiler.cubins([kernel], 80)[kernel] != cubin

    monkeypatch.setenv("CUGEMM_CACHE_DIR", str(path))  # a file, where no folder can be made
    assert compiler.cubins([kernel], 75)[kernel] == cubin


def test_a_failed_compilation_is_one_line():
    with pytest.raises(DeviceError, match=r'^NVRTC cannot compile pool .*"k\w+".*this\.$'):
        compiler.compile_cubin(Kernel.of("pool"), 75)
