"""One comparison: every entry starts in a fresh process, and then they take turns."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from cugemm.bench import machine
from cugemm.bench.contestant import TURN_S, Contestant
from cugemm.bench.entries import OURS, PEERS, Entry, Rules, chosen_peers, own_entry, peer_entries
from cugemm.bench.report import Report, Row
from cugemm.bench.store import Store
from cugemm.bench.subject import Subject
from cugemm.errors import InputError
from cugemm.graph.model import load_model
from cugemm.runtime.cpu.threads import usable_cores
from cugemm.session import Session

_FEWEST_ROUNDS = 4
_FEWEST_CORES_USED = 0.8  # by a runtime that has the machine to itself
_MOST_BATCH_VALUES = 2**28  # 1 GiB as float32, in each process


def _own_entries(store: Store, rules: Rules) -> list[Entry]:
    """Running each here finds what `auto` comes to, and fills the cache of compiled kernels."""
    subject, entries = store.subject, []
    for kernel in rules.kernels:
        path = store.file_for(own_entry(kernel), rules.batch, rules.timeout_s)
        assert path
        with Session(load_model(path), kernel, rules.threads) as session:
            session.run(subject.stacked(subject.timed_samples, rules.batch))
        entries.append(own_entry(session.kernel))
    return list(dict.fromkeys(entries))


def _prepared(store: Store, rules: Rules) -> list[Contestant]:
    subject, peers = store.subject, chosen_peers(rules.peers)
    most = _MOST_BATCH_VALUES // sum(port.size for port in subject.model.inputs)
    if rules.batch > max(most, 1):
        raise InputError(f"A batch of {rules.batch} is over 1 GiB. Give at most {max(most, 1)}.")
    ours = _own_entries(store, rules)
    devices = {entry.device for entry in ours}
    has_int8 = any(entry.precision == "INT8" for entry in ours)
    contestants = []
    for entry in (*ours, *peer_entries(peers, devices, rules.batch, has_int8)):
        if replace(entry, is_split=False).name in rules.left_out:
            continue
        each = Contestant(entry, subject, rules)
        with each.guarded():
            each.path = store.file_for(entry, 1 if entry.is_split else rules.batch, rules.timeout_s)
        if each.path or each.row.error:
            contestants.append(each)
    return contestants


def _notes(subject: Subject, rules: Rules, rows: Sequence[Row]) -> Iterator[str]:
    if any(row.device == "cpu" and (row.cores_used or 1) < _FEWEST_CORES_USED for row in rows):
        yield "The machine was busy, so these times cannot be trusted. Repeat this when it is idle."
    if not subject.samples.files:
        yield (
            "Speed only: with no --calib, the inputs and any calibration are synthetic. Real data "
            "can change cugemm's time, since it decides which layers get 16 bits."
        )
    if not subject.model.files:
        yield (
            "The peers' float model was recovered from this INT8 file, and may have more steps "
            "than the original. For the fairest figures, give FLOAT.onnx --int8 INT8.onnx."
        )
    if subject.is_scored_on_its_calibration:
        yield "The samples that are scored also calibrate, which flatters INT8. Give other --calib."
    if rules.threads and rules.threads > usable_cores():
        yield f"Only {usable_cores()} cores are usable, so every runtime got that many threads."
    if rules.peers is None and all(row.runtime == OURS for row in rows):
        yield "No peer is installed. Run `pip install onnxruntime openvino nncf`."
    for name in sorted(set(rules.peers or ()) - {row.runtime for row in rows}):
        yield f"{PEERS[name]} is not timed on the device that these kernels use."


def prepare(store: Store, rules: Rules) -> list[str]:
    """Only make the files that `compare` needs. Gives a line for each failure."""
    return [each.row.remark for each in _prepared(store, rules) if each.row.error]


def compare(store: Store, rules: Rules) -> Report:
    subject, threads = store.subject, min(rules.threads or usable_cores(), usable_cores())
    contestants = _prepared(store, rules)
    batches = store.batch_files(subject.timed_samples, rules.batch)
    rounds = max(_FEWEST_ROUNDS, round(rules.seconds / TURN_S))

    def running() -> Iterator[Contestant]:
        return (each for each in contestants if not each.row.error)

    store.tell("Timing")
    with ExitStack() as processes:
        for each in running():
            processes.callback(each.close)
            with each.guarded():
                each.start(threads, batches)
        for finished in range(1, 1 + rounds):
            for each in running():
                with each.guarded():
                    each.take_turn(rules.seconds * finished / rounds)
        for each in running():
            with each.guarded():
                each.finish()
                if subject.labelled:
                    store.tell(f"Scoring {each.row.name}")
                    each.score(subject.labelled)
    rows = [each.row for each in contestants]
    inputs = {port.name: port.shape for port in subject.model.inputs}
    notes = list(_notes(subject, rules, rows))
    return Report(inputs, rules.batch, threads, machine.processor(), notes, rows)
