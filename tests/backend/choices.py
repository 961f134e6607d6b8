"""A model on which format 2 chose otherwise than today's code, and the command that saved it.

    PYTHONPATH=RELEASE:. python -P -m tests.backend.choices

RELEASE is an export of commit e9e681b, without its tests.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import detonation as dt

ARCHIVE = Path(__file__).with_name("format_2.tar.xz")
# Lion's one state has the name and the shape of Muon's, so a state does not tell the two apart.
SCHEMES = {"adamw": "muloco:period=3,delay=1", "lion": "muloco:period=3,rest=lion"}
SAVED_AT, ENDS_AT = 3, 7


class Mixer(nn.Module):
    """Format 2 took `filter` and `expert_bias` for hidden, and `classifier.0` for a head."""

    def __init__(self):
        super().__init__()
        self.expert_bias = nn.Parameter(torch.empty(3, 4))
        self.mix = nn.Linear(4, 4)
        self.filter = nn.Conv1d(4, 4, 3, groups=4)
        self.classifier = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        for parameter in self.parameters():
            nn.init.ones_(parameter)

    def forward(self, phase):
        waves = ((torch.arange(p.numel()).square() + phase).sin() for p in self.parameters())
        return sum(p.flatten() @ wave for p, wave in zip(self.parameters(), waves, strict=True))


def new_run(scheme, shards):
    return dt.prepare(Mixer(), scheme, lr=0.1, shards=shards, blocks=[])


def train(model, opt, until):
    """The whole weights of this replica at the end."""
    for step in range(opt.steps_taken, until):
        model(7 * step + 3 * opt.node + 1).backward()
        opt.step()
        opt.zero_grad()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def local_weights(model):
    return [(p.to_local() if hasattr(p, "to_local") else p).detach() for p in model.parameters()]


def _record_on_rank(rank, scratch):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", (scratch / "store").as_uri(), rank=rank, world_size=4)
    with contextlib.chdir(scratch / "files"):
        for name, scheme in SCHEMES.items():
            model, opt = new_run(scheme, shards=2)
            train(model, opt, SAVED_AT)
            dt.save(name, model, opt)
            torch.save((local_weights(model), opt.state_dict()), f"{name}-state-{rank}.pt")
            ending = [weight.detach().clone() for weight in train(model, opt, ENDS_AT)]
            if rank % 2 == 0:
                torch.save(ending, f"{name}-ending-{opt.node}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "files").mkdir()
        torch.multiprocessing.spawn(_record_on_rank, (Path(scratch),), nprocs=4)
        shutil.make_archive(ARCHIVE.with_name("format_2"), "xztar", Path(scratch, "files"))
