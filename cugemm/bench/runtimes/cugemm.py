"""cugemm, through its public interface."""

from functools import partial

import cugemm
from cugemm.bench.runtimes import Runner, Setup, in_turn


def load(setup: Setup) -> Runner:
    run = cugemm.load(setup.path, setup.kernel, setup.threads).run
    return Runner(cugemm.__version__, in_turn(lambda x: partial(run, x[0] if len(x) == 1 else x)))
