"""The cost of `opt.step()` on two gloo ranks of one thread each, beside the paper's own code.

The parameters have GPT-2's shapes, and a time is the median of a few steps. The paper's code runs
in processes of its own. Random runs on flat tensors, as the paper runs it. Temporary memory is the
rise in resident memory during a step.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

PEER = {
    "demo:topk=32": {"replicator": "DeMoReplicator", "options": {"compression_topk": 32}},
    "demo:topk=8": {"replicator": "DeMoReplicator", "options": {"compression_topk": 8}},
    "random:fraction=1/32": {
        "replicator": "RandomReplicator",
        "options": {"compression_rate": 1 / 32},
        "flat": True,
    },
}
OURS = {
    **{name: {"scheme": name, "flat": case.get("flat")} for name, case in PEER.items()},
    "demo:topk=32, torch only": {"scheme": "demo:topk=32", "kernel": "torch"},
    "demo:topk=8, torch only": {"scheme": "demo:topk=8", "kernel": "torch"},
    "striding:fraction=1/32": {"scheme": "striding:fraction=1/32"},
}
SCALED = ("demo:topk=32", "random:fraction=1/32", "striding:fraction=1/32")
A_TENTH = {"layers": 1, "vocabulary": 5900}


def timed(cases, steps, code, ranks=2, device="cpu"):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    command += [Path(__file__).with_name("timed_steps.py").absolute()]
    command += [json.dumps({name: case | {"steps": steps} for name, case in cases.items()}), device]
    environment = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def rows(peer_folder):
    peer = timed(PEER, 3, Path(peer_folder).absolute())
    small = {f"{name} small": OURS[name] | {"size": A_TENTH} for name in SCALED}
    ours = timed(OURS | small, 5, ROOT)
    for name in OURS:
        own, rival = ours[name], peer.get(name.partition(",")[0])
        tenth = ours.get(f"{name} small")
        yield {
            "scheme": name,
            "step, s": own["seconds"],
            "peer, s": rival and rival["seconds"],
            "peer / ours": rival and rival["seconds"] / own["seconds"],
            "ours / fused AdamW": own["seconds"] / own["adamw_seconds"],
            "temporary / parameters": own["temporary_bytes"] / (4 * own["elements"]),
            "collectives": own["collectives"],
            "time a parameter, 124M / 12M": tenth and each(own) / each(tenth),
        }


def each(result):
    return result["seconds"] / result["elements"]
