"""Stands in for ONNX Runtime on the colour classifier, and misbehaves as FAULT says."""

import json
import os
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

__version__ = "0"
FAULT = os.environ["FAULT"]
SessionOptions = SimpleNamespace


def get_available_providers():
    return ["CPUExecutionProvider"]


def spin():
    while True:
        pass


class InferenceSession:
    def __init__(self, path, options, providers):
        print("chatter on standard output")
        self.get_providers, self.calls = get_available_providers, 0
        self.get_inputs = self.get_outputs = lambda: [SimpleNamespace(name="x", type="")]
        facts = {"pid": os.getpid(), "modules": list(sys.modules), "environment": {**os.environ}}
        Path("peer.partial").write_text(json.dumps(facts))
        Path("peer.partial").rename("peer.json")
        if FAULT == "raises":
            raise ValueError("no such\noperator")
        if FAULT == "hangs":
            time.sleep(600)
        if FAULT == "spins":
            threading.Thread(target=spin, daemon=True).start()

    def run(self, names, feed):
        self.calls += 1
        if FAULT == "crashes" and self.calls > 8:
            print("last words", file=sys.stderr, flush=True)
            os._exit(7)
        logits = 4 * feed["x"].mean(axis=(2, 3))
        return [
            {"lies": -logits, "nan": logits * float("nan"), "cuts": logits[:, 1:]}.get(
                FAULT, logits
            )
        ]
