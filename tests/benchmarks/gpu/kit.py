"""These parts run the conformance kit on the device, with a row for each job as it ends."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from reference.conformance import CHECKS, strategies, verify
from simulator.verification import OnRealRanks, OnVirtualRanks
from tests.benchmarks.gpu.machine import device_type, require_triton
from tests.benchmarks.gpu.records import add_note, add_row

# `long` is left out: it waits for the device at each of a thousand steps, on a card that is shared.
GENERATED = [
    "oracle",
    "bytes",
    "conserve",
    "agree",
    "repeat",
    "reload",
    "reach",
    "zero",
    "shards",
    "machine",
]
REAL_SIZES = [check for check in CHECKS if check not in (*GENERATED, "long")]
MUON = "full:update=muon"
FIRST = ["demo", "sparseloco", "muloco", MUON]
REAL_MESHES = [(2, 1), (1, 1), (1, 2)]
HUNG_AFTER_SECONDS = 30
MOST_WORKERS = 12


def with_triton(options):
    """Each check is a job of its own, so that the kernels' variants compile side by side."""
    require_triton()
    checks = ["large"] if options.small else [*REAL_SIZES, *GENERATED]
    jobs = [(scheme, [check], None) for check in checks for scheme in ("demo", "sparseloco")]
    run_jobs(jobs, examples=2 if options.small else None)


def on_virtual_ranks(options):
    if options.small:
        run_jobs([("sparseloco", ["oracle"], None)], examples=2)
        return
    add_note("This is the default profile without `long`.")
    schemes = dict.fromkeys([*FIRST, *strategies.ALL_SCHEMES])
    run_jobs([(scheme, checks, None) for scheme in schemes for checks in (GENERATED, REAL_SIZES)])


def on_real_ranks(options):
    if options.small:
        run_jobs([("demo", ["oracle"], (2, 1))], examples=2)
        return
    add_note("Ranks use NCCL if each has a GPU, and otherwise share one over gloo.")
    schemes, checks = ("demo", "sparseloco", "muloco"), ["oracle", "agree", "reload"]
    run_jobs([(scheme, checks, mesh) for mesh in REAL_MESHES for scheme in schemes], examples=4)


def run_jobs(jobs, examples=None):
    """Run jobs of (scheme, checks, mesh) side by side. Without a mesh, the ranks are virtual."""
    workers = max(1, min(3 * os.cpu_count() // 4, MOST_WORKERS))
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:  # CUDA cannot survive a fork.
        for future in [pool.submit(run_job, *job, examples) for job in jobs]:
            future.result()


def run_job(scheme, checks, mesh, examples):
    started, device = time.perf_counter(), device_type()
    if mesh is None:
        adapter = OnVirtualRanks(scheme, device=device)
    else:
        adapter = OnRealRanks(
            scheme, meshes=[mesh], device=device, timeout_seconds=HUNG_AFTER_SECONDS
        )
    with adapter:
        # Shrinking can take a minute for each check that fails, which is the whole part's time.
        report = verify(adapter, checks=checks, examples=examples, shrink_attempts=0)
    add_row(
        {
            "scheme": scheme,
            "ranks": f"{mesh[0]}x{mesh[1]}" if mesh else "virtual",
            "checks": " ".join(checks),
            "examples": report.examples,
            "seconds": round(time.perf_counter() - started),
            "passed": report.passed if report.examples or report.failures else "does not apply",
        }
    )
    for (_, check), failure in report.failures.items():
        add_note(f"`{scheme}` fails `{check}`:\n\n```text\n{failure}\n```")
