"""Reports on the Triton kernels without a GPU: their compiled code, and the calls of a step.

Both parts replace things for a whole process, so each runs in one of its own.
"""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from tabulate import tabulate
from torch._subclasses import FakeTensor
from triton.backends.compiler import GPUTarget

from detonation import kernels
from detonation.kernels import fused
from detonation.kernels.fused import layout, self_check
from simulator.costs.models.describe import describe
from tests.benchmarks import launches

ARCHITECTURES = (80, 90)
H100_MULTIPROCESSORS = 132


def compiled_rows(architecture):
    """Compiles each variant that the self-check launches, as Triton would for such a GPU."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,  # Triton keeps its kernels by device.
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    rows = {}

    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **variant):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **variant)
        if compiled.hash not in rows:
            names = {"sm": architecture, "kernel": kernel.__name__, **_described(variant)}
            rows[compiled.hash] = names | _resources(compiled)

    with patch.object(triton.JITFunction, "run", compile_only):
        list(self_check.comparisons(fused.FusedKernels(self_check.WARPS), torch.device("cpu")))
    return list(rows.values())


def _described(variant):
    if "DCT" not in variant:
        return {"basis": "", "block": ""}
    block = f"{variant['ROWS']} x {variant['COLUMNS']}" + ", aligned" * variant["ALIGNED"]
    return {"basis": "dct" if variant["DCT"] else "identity", "block": block}


def _resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(number) for name, number in re.findall(r"(REG|STACK|LOCAL):(\d+)", dump)}
    operations = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", dump)
    return {
        "warps": compiled.metadata.num_warps,
        "registers": usage["REG"],
        "spilled bytes": usage["STACK"] + usage["LOCAL"],
        "shared bytes": compiled.metadata.shared,
        "instructions": sum(name != "NOP" for name in operations),
        "FMAs": sum(name.startswith("FFMA") for name in operations),
        "4-byte stores": operations.count("STG.E"),
        "16-byte stores": operations.count("STG.E.128"),
    }


def calls(shapes, scheme, replicas, upload_tables=False):
    """Counts one step's calls on the stand-in GPU, where a launch is one operation.

    With `upload_tables`, it counts as if all rates and addresses changed at every step.
    """
    served = fused.FusedKernels(H100_MULTIPROCESSORS * fused.WARPS_PER_MULTIPROCESSOR)
    upload = layout._uploaded.__wrapped__ if upload_tables else layout._uploaded

    def count_launch(*_, **__):
        torch.empty(0)  # `Counting` sees only what goes through torch.

    with (
        patch.dict(os.environ, DETONATION_KERNEL="triton"),
        patch.object(kernels, "_fused", lambda device: served),
        patch.object(fused, "launch", count_launch),
        patch.object(layout, "_uploaded", upload),
        patch.object(FakeTensor, "data_ptr", lambda tensor: 0),  # A stand-in has no memory.
    ):
        return launches.measure(shapes, scheme, replicas=replicas)


def call_rows():
    shapes = describe("gpt2").shapes
    with launches.stand_in_gpu() as gpu:
        for replicas in (4, 32):
            steps = {
                "torch": gpu.submit(launches.measure, shapes, "demo", replicas=replicas),
                "triton": gpu.submit(calls, shapes, "demo", replicas),
                "triton, new tables": gpu.submit(calls, shapes, "demo", replicas, True),
            }
            for name, future in steps.items():
                step = future.result()
                yield {
                    "replicas": replicas,
                    "kernels": name,
                    "calls": step.operations + step.views,
                    "of which views": step.views,
                    "temporary, MB": round(step.temporary_bytes / 1e6),
                }


if __name__ == "__main__":
    print(f"Triton {triton.__version__}, torch {torch.__version__}\n")
    with ProcessPoolExecutor(len(ARCHITECTURES), get_context("spawn")) as compilers:
        for rows in compilers.map(compiled_rows, ARCHITECTURES):
            print(tabulate(rows, "keys", "github"), end="\n\n")
    print(tabulate(list(call_rows()), "keys", "github"))
