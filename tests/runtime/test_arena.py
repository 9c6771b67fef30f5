from itertools import combinations

import numpy as np

from cugemm.plan import Buffer
from cugemm.runtime.arena import ALIGNMENT_BYTES, lay_out


def test_buffers_that_are_alive_together_never_overlap():
    random = np.random.default_rng(0)
    for batch in (1, 3) * 10:
        buffers = [Buffer(int(random.integers(1, 40)), 3, 16) for _ in range(12)]
        lives = {buffer: sorted(random.integers(0, 15, 2).tolist()) for buffer in buffers}
        touched = [[b.view() for b in buffers if task in lives[b]] for task in range(15)]
        arena = lay_out(touched, batch=batch)
        starts = arena.offsets_bytes
        ends = {buffer: starts[buffer] + batch * buffer.size_bytes for buffer in buffers}
        assert max(ends.values()) <= arena.size_bytes
        assert not any(start % ALIGNMENT_BYTES for start in starts.values())
        for a, b in combinations(buffers, 2):
            if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
                assert ends[a] <= starts[b] or ends[b] <= starts[a]


def test_a_chain_needs_room_for_two_buffers():
    views = [Buffer(8, 8, 16).view() for _ in range(9)]
    touched = [views[index : index + 2] for index in range(8)]
    assert lay_out(touched).size_bytes == 2 * 1024
    assert lay_out(touched, precedes=lambda i, j: False).size_bytes == 9 * 1024
