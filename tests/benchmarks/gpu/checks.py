"""The conformance kit, and a run that is saved and resumed, on the device."""

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from tabulate import tabulate

import detonation as dt
from reference.conformance import strategies, verify
from reference.conformance.report import Report
from simulator.launch.team import Team
from simulator.verification import OnRealRanks, OnVirtualRanks
from tests.backend.ranks import Runner, run_on
from tests.backend.toys import Toy, snapshot, tokens, train

RANKS = {
    "Virtual ranks": (OnVirtualRanks, None),
    "One real rank (NCCL, on a GPU)": (OnRealRanks, [(1, 1)]),
    "Two real ranks (gloo, if they share a card)": (OnRealRanks, [(2, 1), (1, 2)]),
}
RESUMED = ["demo:wire=sign", "random", "powersgd:rank=1", "diloco:period=4,delay=3,compress=demo"]


def kit(options):
    """The default profile, in three processes for every four cores."""
    schemes = ["demo"] if options.small else list(strategies.ALL_SCHEMES)
    settings = {"checks": ["oracle"], "examples": 2} if options.small else {}
    workers = min(max(1, 3 * os.cpu_count() // 4), 12)
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        rows = {title: [] for title in RANKS}
        for scheme in schemes:
            for title, own in rows.items():
                own.append(pool.submit(_row, title, scheme, options.device, settings))
        reports = {title: _joined([row.result() for row in own]) for title, own in rows.items()}
    text = "\n\n".join(f"{title}\n\n```text\n{report}\n```" for title, report in reports.items())
    return text, all(report.passed for report in reports.values())


def _row(title, scheme, device, settings):
    torch.set_num_threads(1)
    kind, meshes = RANKS[title]
    with kind(scheme, meshes=meshes, device=device) as adapter:
        report = verify(adapter, **settings)
    verdict = f"{report.examples} examples passed" if report.passed else str(report)
    print(f"{title}, {scheme}: {verdict}", file=sys.stderr, flush=True)
    return report


def _joined(reports):
    return Report({s: row for r in reports for s, row in r.results.items()}, reports[0].limits)


def resume(options):
    rows, schemes = [], RESUMED[:1] if options.small else RESUMED
    for ranks, meshes in ((1, [1]), (2, [1, 2])):
        with closing(Team(ranks, Runner, 300, gpus=True)) as team:
            for shards, scheme in ((shards, scheme) for shards in meshes for scheme in schemes):
                with tempfile.TemporaryDirectory() as folder:
                    own = run_on(team, resumed, scheme, shards, Path(folder), options.device)
                rows.append(own[0] | {"same bits": all(row["same bits"] for row in own)})
    passed = all(r["same bits"] and r["last loss"] < r["first loss"] / 2 for r in rows)
    return tabulate(rows, "keys", "github", floatfmt=".3f"), passed


def resumed(scheme, shards, folder, device, **options):
    """A run with dropout, in bf16, that goes on from a save; beside one that never stopped."""

    def prepared(seed):
        torch.manual_seed(seed)
        return dt.prepare(
            Toy(0.2).to(device), scheme, 0.05, shards=shards, precision="bf16", **options
        )

    @torch.no_grad()
    def loss():
        with torch.random.fork_rng([opt.device] if opt.device.type == "cuda" else []):
            return model(tokens(0, count=256).to(opt.device)).item()

    model, opt = prepared(seed=0)
    first = loss()
    train(model, opt, 6)
    dt.save(folder, model, opt)
    train(model, opt, 60)
    unbroken = snapshot(model, opt)
    model, opt = prepared(seed=1)
    dt.load(folder, model, opt)
    train(model, opt, 60)
    same = [np.array_equal(values, unbroken[name]) for name, values in snapshot(model, opt).items()]
    return {
        "scheme": scheme,
        "mesh": "x".join(map(str, opt.mesh.shape)),
        "on": f"{opt.device.type}, {dist.get_backend(opt.mesh.get_group('replica'))}",
        "first loss": first,
        "last loss": loss(),
        "same bits": opt.replicas_agree() and all(same),
    }
