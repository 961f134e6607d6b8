"""This part measures whole training steps, and puts them beside what `sim.predict` says."""

import gc
import statistics
import time

import torch
from torch import nn

import detonation as dt
import simulator as sim
from simulator.costs.hardware.devices import device_named
from tests.benchmarks.gpu.machine import device_type
from tests.benchmarks.gpu.records import Skipped, add_note, add_row

SCHEMES = ["demo", "full:wire=bf16", "diloco"]
WARM_UP_STEPS, TIMED_STEPS = 2, 10


class LanguageModel(nn.Module):
    """This decoder has GPT-2's shapes by default, in torch's own layers."""

    def __init__(self, width=768, layers=12, vocabulary=50304):
        super().__init__()
        self.tokens, self.head = (
            nn.Embedding(vocabulary, width),
            nn.Linear(width, vocabulary, False),
        )
        self.head.weight = nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )

    def forward(self, tokens):
        # It takes tokens alone, so that `predict` can trace it and need not guess its work.
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        hidden = self.tokens(tokens)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(
            self.head(hidden).flatten(0, 1).float(), tokens.flatten()
        )


def beside_measurements(options):
    on_gpu = device_type() == "cuda"
    device = device_named(torch.cuda.get_device_name()) if on_gpu else "cpu"
    if device is None:
        raise Skipped("`predict` has no entry for this GPU, so there is nothing to compare.")
    size, batch = ((), (8, 1024)) if on_gpu and not options.small else ((64, 2, 256), (2, 64))
    cluster = sim.Cluster(nodes=1, gpus_per_node=1, device=device)
    with torch.device("meta"):
        model = LanguageModel(*size)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    add_note(
        f"The model has {parameters:,} parameters, and a batch {batch[0]} x {batch[1]} tokens."
    )
    for scheme in SCHEMES[:1] if options.small else SCHEMES:
        prediction = sim.predict(model, scheme, cluster, batch_size=batch[0], seq_len=batch[1])
        predicted = {
            "step, ms": 1e3 * prediction.step_seconds,
            "optimizer, ms": 1e3 * prediction.time["optimizer"],
            "peak memory, GB": prediction.memory_bytes / 1e9,
        }
        for figure, measured in measure(scheme, size, batch, on_gpu).items():
            add_row(
                {
                    "scheme": scheme,
                    "figure": figure,
                    "measured": measured,
                    "predicted": predicted[figure],
                    "error": f"{predicted[figure] / measured - 1:+.0%}",
                }
            )


def measure(scheme, size, batch, on_gpu):
    if on_gpu:
        gc.collect()  # FSDP's hooks hold the last scheme's model in a cycle.
        torch.cuda.reset_peak_memory_stats()
        left_over = torch.cuda.memory_allocated()
    with torch.device(device_type()):  # One core would take seconds to draw the weights.
        model = LanguageModel(*size)
    model, opt = dt.prepare(model, scheme, 1e-4, precision="bf16" if on_gpu else None)
    tokens = torch.randint(model.tokens.num_embeddings, batch, device=opt.device)

    def milliseconds():
        torch.get_device_module(opt.device).synchronize()
        return 1e3 * time.perf_counter()

    whole, optimizer = [], []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        started = milliseconds()
        model(tokens).backward()
        stepping = milliseconds()
        opt.step()
        ended = milliseconds()
        opt.zero_grad()
        whole.append(ended - started)
        optimizer.append(ended - stepping)
    figures = {
        "step, ms": statistics.median(whole[WARM_UP_STEPS:]),
        "optimizer, ms": statistics.median(optimizer[WARM_UP_STEPS:]),
    }
    if on_gpu:
        figures["peak memory, GB"] = (torch.cuda.max_memory_allocated() - left_over) / 1e9
    return figures
