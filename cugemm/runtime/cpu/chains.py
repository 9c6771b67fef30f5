"""Joining steps into chains, which run one block of pixels through each of them in turn."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from cugemm.kernels.cpu.parameters import OVERREAD_BYTES, OVERREAD_PIXELS, STAGE_OFFSET, STEP
from cugemm.plan import Buffer, Conv, Decode, DecodeAnchors, Step, round_up, writes
from cugemm.runtime.cpu.encoded import Encoded

_BLOCK_CELLS = 80  # whole register tiles, and whole vectors of the decoder
_LINKS_PER_LINE = 4  # of 16 channels each, so that two threads do not write one cache line
_CUT = ("total", "grain", "blocks")


def join_heads(records: Mapping[Step, list[Encoded]]) -> dict[Step, list[Encoded]]:
    """A head takes over its last convolutions' records, or their logits would fill megabytes."""
    joined = dict(records)
    for head in records:
        if not isinstance(head, Decode | DecodeAnchors):
            continue
        logits = {view.buffer for view in head.reads}
        writers = [step for step in records if logits & {view.buffer for view in writes(step)}]
        readers = [step for step in records if logits & {view.buffer for view in step.reads}]
        if readers == [head] and all(_can_join(step, records[step]) for step in writers):
            links = [records[step][0] for step in (*writers, head)]
            joined |= {step: [] for step in writers} | {head: [_head_chain(links, logits)]}
    return joined


def _can_join(step: Step, records: list[Encoded]) -> bool:
    """Whether it is one record, whose kernel takes any range of pixels."""
    kernels = records[0].kernels
    takes_ranges = kernels.get("stage") == "gemm.stage" or "pointwise" in kernels["kernel"]
    return isinstance(step, Conv) and step.is_pointwise and len(records) == 1 and takes_ranges


def _head_chain(links: list[Encoded], logits: set[Buffer]) -> Encoded:
    *convolutions, head = links
    resized = [
        replace(each, fields=each.fields | {"block_size": _BLOCK_CELLS}) for each in convolutions
    ]
    chain = Encoded(head.label, head.lanes, links=[*resized, head])
    chain.cut("chain.run", int(head.fields["total"]), _BLOCK_CELLS, _BLOCK_CELLS)
    chain.cut_channels(len(links), len(links), len(links))

    widest = max(each.staging_bytes // int(each.fields["block_size"]) for each in convolutions)
    used_bytes = round_up(max(head.staging_bytes, (widest + 1) * _BLOCK_CELLS + 768), 64)
    for buffer in logits:
        chain.scratch_offsets[buffer] = STAGE_OFFSET + used_bytes
        used_bytes += (_BLOCK_CELLS + OVERREAD_PIXELS) * buffer.channels * buffer.dtype.itemsize
    _make_room(chain, used_bytes)
    return chain


def _make_room(chain: Encoded, used_bytes: int) -> None:
    """For the copy of a link's record, after what the links use of the stage."""
    chain.set(link_offset=STAGE_OFFSET + used_bytes)
    chain.staging_bytes = used_bytes + STEP.itemsize + 64


def join_groups(records: Sequence[Encoded]) -> list[Encoded]:
    """A grouped convolution's many small steps as one, so that threads seldom wait."""
    runs = (list(run) for _, run in groupby(records, _side_by_side))
    return [_group_chain(run) if len(run) > 1 else run[0] for run in runs]


def _side_by_side(record: Encoded) -> object:
    """Equal for records that have the same blocks, and cannot read what one another write."""
    views = {role: view.buffer for role, view in record.views.items()}
    target = views.pop("target", None)
    if not target or target in views.values() or views.keys() - {"residual"} != {"source"}:
        return object()
    return target, views, record.lanes, [record.fields[name] for name in _CUT]


def _group_chain(links: list[Encoded]) -> Encoded:
    chain = Encoded(links[0].label, links[0].lanes, links=links, kernels={"kernel": "chain.run"})
    chain.set(**{name: links[0].fields[name] for name in _CUT})
    chain.cut_channels(len(links), len(links), _LINKS_PER_LINE)
    _make_room(chain, round_up(max(each.staging_bytes for each in links) + OVERREAD_BYTES, 64))
    return chain
