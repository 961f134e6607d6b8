"""The runner gives a part a process of its own, and ends it with its children at a time limit."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tests.benchmarks.gpu import records

ROOT = Path(__file__).parents[3]
POLL_SECONDS = 0.25
REAP_SECONDS = 2  # A process that is stuck in the GPU's driver may outlast even SIGKILL.
TAIL_LINES = 40
# Kernels that fail their self-check give way to torch's, which would then pass in their name.
FALLBACK_WARNING = re.compile(r"Warning: .*(triton|DETONATION_KERNEL).*", re.IGNORECASE)


@dataclass
class Outcome:
    """An outcome holds what a part has given so far. `failure` and `skipped` are reasons."""

    name: str
    limit: float
    seconds: float = 0.0
    is_over: bool = False
    rows: list[dict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: str | None = None
    failure: str | None = None
    output_tail: str = ""

    def take(self, sent):
        self.rows = [content for kind, content in sent if kind == "row"]
        self.notes = [content for kind, content in sent if kind == "note"]
        self.skipped = next((content for kind, content in sent if kind == "skipped"), None)


def run_part(name, part, settings, limit, show):
    """Run a part for at most `limit` seconds, and call `show` with its outcome as that grows."""
    outcome, started = Outcome(name, limit), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as folder:
        records_file, log = Path(folder, "records"), Path(folder, "log")
        records_file.touch()
        environment = environment_for(part, records_file)
        process = start(part, settings, environment, log)
        try:
            while (status := process.poll()) is None and time.monotonic() - started < limit:
                outcome.take(records.read(records_file))
                show(outcome)
                time.sleep(POLL_SECONDS)
        finally:
            kill_with_children(process)
        outcome.take(records.read(records_file))
        output = log.read_text(errors="replace")
    outcome.seconds, outcome.is_over = time.monotonic() - started, True
    outcome.failure = find_failure(outcome, status, output, environment["DETONATION_KERNEL"])
    outcome.output_tail = "\n".join(output.splitlines()[-TAIL_LINES:])
    show(outcome)


def environment_for(part, records_file):
    return os.environ | {
        records.FILE_VARIABLE: str(records_file),
        # On a GPU torch's kernels are the default, so a rehearsal on the CPU takes them too.
        "DETONATION_KERNEL": part.kernel or os.environ.get("DETONATION_KERNEL", "torch"),
        "OMP_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # Or each of dozens of processes compiles the source.
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONWARNINGS": "",  # A user's filter must not hide a fallback.
        "TMPDIR": str(records_file.parent),  # A part that is killed cannot tidy up.
    }


def start(part, settings, environment, log):
    command = [sys.executable, "-m", f"{__package__}.worker", part.function, json.dumps(settings)]
    # A file and not a pipe, which a child that survives could hold open.
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def kill_with_children(process):
    """Kill the part's process group. No part may use torchrun, whose ranks leave that group."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(REAP_SECONDS)


def find_failure(outcome, status, output, kernel):
    if status is None:
        return "it ran out of time"
    if status != 0:
        return f"it ended with status {status}"
    if kernel == "triton" and (warning := FALLBACK_WARNING.search(output)):
        return f"the Triton kernels fell back ({warning[0]})"
    if any(row.get("passed") is False for row in outcome.rows):
        return "a check did not pass"
    if not outcome.rows and not outcome.skipped:
        return "it gave no result"
    return None
