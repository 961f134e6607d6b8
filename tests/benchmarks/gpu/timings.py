"""The optimizer's step beside others', and a whole training step beside `predict`."""

import statistics
import time
from contextlib import closing

import torch
from tabulate import tabulate
from torch import nn

import detonation as dt
import simulator as sim
from simulator.costs.hardware.devices import device_named
from simulator.launch.team import Team
from tests.backend.ranks import Runner, run_on
from tests.benchmarks.step_cost import PEER, ROOT, timed

DEMO, RANDOM = "demo:topk=32", "random:fraction=1/32"
CASES = {name: {"scheme": name} for name in (DEMO, RANDOM, "full:wire=bf16", "diloco")}
SIZES = {"GPT-2": {}, "an eighth of each tensor": {"shards": 8}}
SMALL = {"a small one": {"layers": 1, "vocabulary": 512, "shards": 16}}
PREDICTED = ("demo", "full:wire=bf16", "diloco")


def steps(options):
    """One rank, so nothing travels. The median step, from its call until the device is idle."""
    sizes, count = (SMALL, 2) if options.small else (SIZES, 30 if options.device == "cuda" else 3)
    cases = {f"{m}/{n}": c | {"size": size} for m, size in sizes.items() for n, c in CASES.items()}
    ours, peer = timed(cases, count, ROOT, 1, options.device), {}
    if options.peer.is_dir() and not options.small:
        rivals = {f"{m}/{DEMO}": PEER[DEMO] | {"size": size} for m, size in sizes.items()}
        peer = timed(rivals, 3, options.peer.absolute(), 1, options.device)
    rows = []
    for key, own in ours.items():
        model, name = key.split("/", 1)
        rival, temporary = peer.get(key), own.get("temporary_bytes")
        rows.append(
            {
                "weights": model,
                "optimizer": name,
                "step, ms": 1e3 * own["seconds"],
                "over fused AdamW": own["seconds"] / own["adamw_seconds"],
                "paper's code over ours": rival and rival["seconds"] / own["seconds"],
                "temporary, MB": temporary and temporary / 1e6,
            }
        )
    note = "The paper's code was not timed; `make .peer` installs it."
    if peer:
        note = "On one rank the paper's code does not compress, and ours does."
    return tabulate(rows, "keys", "github", floatfmt=".2f") + f"\n\n{note}", True


class LanguageModel(nn.Module):
    """GPT-2's shapes by default, in torch's own layers."""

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

    def forward(self, tokens, mask):
        hidden = self.tokens(tokens)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(
            self.head(hidden).flatten(0, 1).float(), tokens.flatten()
        )


def predictions(options):
    on_gpu = options.device == "cuda"
    name = device_named(torch.cuda.get_device_name()) if on_gpu else "cpu"
    if name is None:
        return "`predict` has no entry for this GPU, so there is nothing to compare.", True
    size, batch = ((), (8, 1024)) if on_gpu and not options.small else ((64, 2, 256), (2, 64))
    cluster, rows = sim.Cluster(nodes=1, gpus_per_node=1, device=name), []
    for scheme in PREDICTED:
        with closing(Team(1, Runner, 300, gpus=True)) as team:  # Its peak memory is then its own.
            ((whole, own, peak),) = run_on(team, _measured, scheme, size, batch, on_gpu)
        with torch.device("meta"):
            model = LanguageModel(*size)
        said = sim.predict(model, scheme, cluster, batch_size=batch[0], seq_len=batch[1])
        figures = {
            "step, ms": (1e3 * whole, 1e3 * said.step_seconds),
            "optimizer, ms": (1e3 * own, 1e3 * said.time["optimizer"]),
            **({"peak memory, GB": (peak / 1e9, said.memory_bytes / 1e9)} if on_gpu else {}),
        }
        rows += [(scheme, what, a, b, f"{b / a - 1:+.0%}") for what, (a, b) in figures.items()]
    headers = ("scheme", "figure", "measured", "predicted", "error")
    note = f"{said.parameters:,} parameters and a batch of {batch[0]} x {batch[1]} tokens."
    return f"{note}\n\n{tabulate(rows, headers, 'github', floatfmt='.2f')}", True


def _measured(scheme, size, batch, on_gpu):
    model, opt = dt.prepare(
        LanguageModel(*size), scheme, 1e-4, precision="bf16" if on_gpu else None
    )
    mask = nn.Transformer.generate_square_subsequent_mask(batch[1], opt.device)
    tokens = torch.randint(model.tokens.num_embeddings, batch, device=opt.device)

    def now():
        torch.get_device_module(opt.device).synchronize()
        return time.perf_counter()

    seconds = []
    for _ in range(12):
        started = now()
        model(tokens, mask).backward()
        stepping = now()
        opt.step()
        seconds.append(((ended := now()) - started, ended - stepping))
        opt.zero_grad()
    whole, own = map(statistics.median, zip(*seconds[2:], strict=True))
    return whole, own, on_gpu and torch.cuda.max_memory_allocated()
