"""This command checks and times the backend on a GPU, and writes a report as it goes.

It fails unless every part passed or said why it was skipped. With DETONATION_KERNEL=triton, every
part uses the fused kernels.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

from tests.benchmarks.gpu.parts import PARTS
from tests.benchmarks.gpu.report import Report
from tests.benchmarks.gpu.runner import run_part

RESERVED_SHARE = 0.02  # Of the time, for starting this command and ending its last part.


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--minutes", type=float, default=8, help="for all parts together")
    parser.add_argument("--report", type=Path, default=Path("results/gpu.md"))
    parser.add_argument("--peer", type=Path, default=Path(".peer"), help="the paper's own code")
    parser.add_argument("--small", action="store_true", help="rehearse at the smallest sizes")
    options = parser.parse_args(arguments)
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    return options


def main(arguments=None):
    """Run the parts, and return 1 if any failed or ran out of time, or else 0."""
    options = parse(arguments)
    deadline = time.monotonic() + 60 * options.minutes * (1 - RESERVED_SHARE)
    settings = {"small": options.small, "peer": str(options.peer.absolute())}
    waiting = [name for name in PARTS if name in options.only or PARTS[name].always_runs]
    report = Report(options.report, waiting)
    while waiting:
        # A part that hangs uses up only its own share, and what one leaves goes to all the rest.
        share = PARTS[waiting[0]].seconds / sum(PARTS[name].seconds for name in waiting)
        limit = share * (deadline - time.monotonic())
        name = waiting.pop(0)
        run_part(name, PARTS[name], settings, limit, report.update)
    report.finish()
    return 1 if report.failed else 0


if __name__ == "__main__":
    # A part is in a session of its own, so these signals reach it only through our clean-up.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
