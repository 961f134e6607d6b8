"""Checks and times the backend on this machine's GPU, or on its CPU, and writes a report."""

import argparse
import sys
import time
import traceback
from pathlib import Path

import torch

from detonation.backend.facts import platform_facts
from detonation.kernels import kernels_for
from tests.benchmarks.gpu import checks, timings

# Timings come first, while nothing else runs. Each part gives its text, and whether it passed.
PARTS = {
    "step": timings.steps,
    "predict": timings.predictions,
    "resume": checks.resume,
    "kit": checks.kit,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--report", type=Path, default=Path("results/gpu.md"))
    parser.add_argument("--peer", type=Path, default=Path(".peer"), help="the paper's own code")
    parser.add_argument("--small", action="store_true", help="only try the command itself")
    options = parser.parse_args(arguments)
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    options.report.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    with options.report.open("w") as report:

        def say(text):
            for file in (report, sys.stdout):
                print(text, file=file, flush=True)

        processor, version = platform_facts(torch.device(options.device)).values()
        kernels = kernels_for(torch.empty(0, device=options.device)).name
        say(f"# On {processor}, with torch {version} and the {kernels} kernels")
        if options.device == "cpu":
            say("\nThere is no GPU here, so this report says nothing about CUDA.")
        for name in options.only:
            started = time.perf_counter()
            try:
                text, passed = PARTS[name](options)
            except Exception:  # The other parts are still worth having.
                text, passed = f"```text\n{traceback.format_exc()}```", False
            failed += [] if passed else [name]
            say(f"\n## {name} ({time.perf_counter() - started:.0f} s)\n\n{text}")
        say(f"\nFailed: {', '.join(failed)}." if failed else "\nEvery check passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
