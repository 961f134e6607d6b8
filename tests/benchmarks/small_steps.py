"""The cost of `opt.step()` where Python bounds it: 150 tensors of a few hundred elements each.

It runs on one rank and one thread, in plain torch. Each step is timed in turn with one of fused
AdamW, and the ratio is that of their medians. DiLoCo's time is the mean over a whole period. Plain
DeMo makes a few operations for each shape of tile, so its worst case is a model in which no two
tensors have the same shape.
"""

import os
import statistics
import time
from unittest.mock import patch

import torch

import detonation as dt

SCHEMES = ("demo", "random", "full", "diloco")
MODELS = {
    "three shapes": [(16, 16), (256,), (24, 16)] * 50,
    "no two alike": [(8 + n % 15, 17 + n // 15) for n in range(150)],
}
STEPS, TURNS = 100, 9


def seconds(optimizer):
    started = time.process_time()
    for _ in range(STEPS):
        optimizer.step()
    return (time.process_time() - started) / STEPS


def measure(shapes, scheme):
    model = torch.nn.ParameterList(torch.randn(shape) for shape in shapes)
    for parameter in model:
        parameter.grad = torch.randn_like(parameter)
    ours = dt.Optimizer(model.parameters(), scheme, weight_decay=0.01, model=model)
    fused = torch.optim.AdamW(model.parameters(), fused=True)
    turns = [(seconds(ours), seconds(fused)) for _ in range(1 + TURNS)]
    return map(statistics.median, zip(*turns[1:], strict=True))


def rows():
    torch.set_num_threads(1)
    for name, shapes in MODELS.items():
        for scheme in SCHEMES:
            with patch.dict(os.environ, DETONATION_KERNEL="torch"):
                ours, fused = measure(shapes, scheme)
            yield {"model": name, "scheme": scheme, "ms": 1e3 * ours, "over AdamW": ours / fused}
