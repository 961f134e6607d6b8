"""Compiles the Triton kernels without a GPU, and counts the calls of a step with them.

Both parts replace things for a whole process, so each runs in one of its own.
"""

import os
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch._subclasses import FakeTensor
from triton.backends.compiler import GPUTarget

from detonation import kernels
from detonation.kernels import fused
from detonation.kernels.fused import layout, self_check
from tests.support import stand_in_gpu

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
        return stand_in_gpu.measure(shapes, scheme, replicas=replicas)
