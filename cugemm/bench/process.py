"""Starting a worker process, asking it things, and making sure that it ends."""

import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from typing import Any

_NO_USAGE_STATISTICS = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "CI": "true",  # for OpenVINO releases that do not know the variable above
    "NNCF_CI": "1",
}
_LONGEST_REASON = 300  # characters


class WorkerError(Exception):
    """A runtime failed, crashed or hung. The message is one line."""

    def __init__(self, reason: str) -> None:
        super().__init__(textwrap.shorten(reason, _LONGEST_REASON, placeholder=" ..."))


class Worker:
    """It is stopped between requests, so threads that it leaves spinning slow nobody else."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # In a group of its own, Ctrl-C does not reach it, and one signal reaches all its children.
        # If this process is killed, the system hangs up on such a group, or its input ends.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "cugemm.bench.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | _NO_USAGE_STATISTICS | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,
        )

    def ask(self, method: str, *arguments: object, expected_s: float = 0) -> Any:
        """The result of a method of `worker.Server`. The time limit begins after `expected_s`."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        self._signal(signal.SIGCONT)
        try:
            pickle.dump((method, arguments), requests)
            requests.flush()
            if not select.select([replies], [], [], expected_s + self._timeout_s)[0]:
                raise WorkerError(f"It gave no answer in {self._timeout_s:g} s. Raise --timeout.")
            result, failure = pickle.load(replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise WorkerError(self._how_it_ended()) from None
        finally:
            self._signal(signal.SIGSTOP)
        if failure:
            raise WorkerError(failure)
        return result

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()
        for file in (self._process.stdin, self._process.stdout, self._log):
            assert file
            with suppress(BrokenPipeError):
                file.close()

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:  # Later its id may be another process's.
            os.killpg(self._process.pid, number)

    def _how_it_ended(self) -> str:
        self._signal(signal.SIGKILL)  # for its children; its own status is settled
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"It crashed ({cause}). {last_words}"
