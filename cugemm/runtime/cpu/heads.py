"""Joining a detection head to its last convolutions, whose float logits would fill megabytes."""

from collections.abc import Mapping
from dataclasses import replace

from cugemm.kernels.cpu.parameters import OVERREAD_PIXELS, STAGE_OFFSET, STEP
from cugemm.plan import Buffer, Conv, Decode, DecodeAnchors, Step, divide_up, writes
from cugemm.runtime.cpu.encoded import Encoded

_BLOCK_CELLS = 80  # whole register tiles, and whole vectors of the decoder


def join_heads(records: Mapping[Step, list[Encoded]]) -> dict[Step, list[Encoded]]:
    """The same steps, with none of their own for the convolutions that a head now runs."""
    joined = dict(records)
    for head in records:
        if not isinstance(head, Decode | DecodeAnchors):
            continue
        logits = {view.buffer for view in head.reads}
        writers = [step for step in records if logits & {view.buffer for view in writes(step)}]
        readers = [step for step in records if logits & {view.buffer for view in step.reads}]
        if readers == [head] and all(_can_join(step, records[step]) for step in writers):
            links = [records[step][0] for step in (*writers, head)]
            joined |= {step: [] for step in writers} | {head: [_chain(links, logits)]}
    return joined


def _can_join(step: Step, records: list[Encoded]) -> bool:
    """Whether it is one record, whose kernel takes any range of pixels."""
    kernels = records[0].kernels
    takes_ranges = kernels.get("stage") == "gemm.stage" or "pointwise" in kernels["kernel"]
    return isinstance(step, Conv) and step.is_pointwise and len(records) == 1 and takes_ranges


def _chain(links: list[Encoded], logits: set[Buffer]) -> Encoded:
    *convolutions, head = links
    resized = [
        replace(each, fields=each.fields | {"block_size": _BLOCK_CELLS}) for each in convolutions
    ]
    chain = Encoded(head.label, head.lanes, links=[*resized, head])
    chain.cut("chain.run", int(head.fields["total"]), _BLOCK_CELLS, _BLOCK_CELLS)

    widest = max(each.staging_bytes // int(each.fields["block_size"]) for each in convolutions)
    used_bytes = divide_up(max(head.staging_bytes, (widest + 1) * _BLOCK_CELLS + 768), 64) * 64
    for buffer in logits:
        chain.scratch_offsets[buffer] = STAGE_OFFSET + used_bytes
        used_bytes += (_BLOCK_CELLS + OVERREAD_PIXELS) * buffer.channels * buffer.dtype.itemsize
    chain.set(link_count=len(links), link_offset=STAGE_OFFSET + used_bytes)
    chain.staging_bytes = used_bytes + STEP.itemsize + 64
    return chain
