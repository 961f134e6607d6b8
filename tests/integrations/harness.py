"""One task, the plain loop that every trainer must equal, and a meter on the real sockets."""

import os
import socket
import struct
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file

import detonation as dt
from tests.support.elastic.cluster import until
from tests.support.ranks import of_every_rank, run_on
from tests.support.rotation import one_in
from tests.support.toys import weights

# DiLoCo meets at steps 3 and 6, so runs of 7 steps end, and saves at step 4 fall, in mid-period.
SCHEMES = ["demo:topk=256", "diloco:period=3"]
STEPS, SAVED_AT, ACCUMULATE = 7, 4, 2
LR, DECAY, CLIP, WARM_UP = 0.01, 0.1, 0.5, 2
ROWS = torch.randint(32, (64, 8), generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"input_ids": row, "labels": row} for row in ROWS]

each_mesh = pytest.mark.parametrize("shards", [1, 2], ids=["2x1", "2x2"])
needs_proc = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it reads /proc")


def each_scheme_and_mesh(turn):
    """A test takes both schemes and both meshes, and the next one pairs them the other way."""
    first, second = SCHEMES
    pairs = [(first, 1), (first, 2), (second, 2), (second, 1)]
    return pytest.mark.parametrize(("scheme", "shards"), one_in(2, pairs, turn))


def on_two_replicas(test):
    """Runs a test's body on 2 x `shards` ranks, which look as if torchrun had started them."""

    def launched(**keywords):
        with as_under_torchrun(keywords["shards"]):
            test(**keywords)

    def run(**keywords):
        run_on(2 * keywords["shards"], launched, **keywords)

    run.__wrapped__, run.__name__ = test, test.__name__
    return run


@contextmanager
def as_under_torchrun(shards):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    described = {"RANK": rank, "WORLD_SIZE": ranks, "GROUP_RANK": rank // shards}
    described |= {"LOCAL_RANK": rank % shards, "LOCAL_WORLD_SIZE": shards, "OMP_NUM_THREADS": 1}
    described |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "TORCHELASTIC_RUN_ID": "test"}
    with patch.dict(os.environ, {name: str(value) for name, value in described.items()}):
        try:
            yield
        finally:
            forget_accelerator()


def forget_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def gpt2(dropout=0.0, seed=0):
    torch.manual_seed(seed)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=64, n_layer=1, n_head=2, use_cache=False, **rates
    )
    config.bos_token_id = config.eos_token_id = 0
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Or Trainer would count the first label, which has no loss.
    return model


def decay_groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": DECAY},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0},
    ]


def schedule(opt):
    return transformers.get_linear_schedule_with_warmup(opt, WARM_UP, STEPS)


def plain_loop(scheme, shards, model=None, bf16=False, clips_by_group=False):
    """Each rank takes every n-th example, one at a time, as the trainers deal them. The order of
    a sum decides its rounding, and Lightning takes the norm group by group."""
    model = model or gpt2()
    model, opt = dt.prepare(model, scheme, LR, shards=shards, param_groups=decay_groups(model))
    scheduler, rows = schedule(opt), iter(ROWS[dist.get_rank() :: dist.get_world_size(), None])
    by_group = [p for group in opt.param_groups for p in group["params"]]
    for _ in range(STEPS):
        for _ in range(ACCUMULATE):
            with torch.autocast("cpu", enabled=bf16):
                loss = model(row := next(rows), labels=row).loss
            (loss / ACCUMULATE).backward()
        torch.nn.utils.clip_grad_norm_(by_group if clips_by_group else model.parameters(), CLIP)
        opt.step()
        opt.zero_grad()
        scheduler.step()
    return model, opt


def mean_weights_and_loss(model, opt):
    with opt.consensus(), torch.no_grad():
        return weights(model), model.eval()(ROWS[:8], labels=ROWS[:8]).loss.item()


def final_weights(model, opt):
    """What a trainer should leave in its model."""
    with opt.consensus():
        return weights(model)


class Apart:
    """Shows that local steps never join the replicas. A trainer calls `after` at each step's end.

    It counts the collectives that span replicas. The second replica also rests after its first
    step, until the first has taken the last before the meeting.
    """

    def __init__(self, folder, shards, period):
        self.signal, self.replica, self.last = (
            folder / "ran on",
            dist.get_rank() // shards,
            period - 1,
        )
        self.counts = []

    def after(self, opt):
        if opt.steps_taken <= self.last:
            groups = dist.group.WORLD, opt.mesh.get_group("replica")
            self.counts.append(sum(group._get_sequence_number_for_group() for group in groups))
        if (self.replica, opt.steps_taken) == (0, self.last):
            self.signal.touch()
        if (self.replica, opt.steps_taken) == (1, 1):
            until(self.signal.exists, "the other replica to run on")

    def check(self):
        assert self.counts == self.counts[:1] * self.last


def stream(sizes):
    """Rows that name their place, in files of these sizes."""
    import datasets

    def read(files):
        for start, count in files:
            for row in ROWS[start : start + count].tolist():
                yield {"input_ids": row, "labels": row}

    files = [(sum(sizes[:n]), count) for n, count in enumerate(sizes)]
    return datasets.IterableDataset.from_generator(read, gen_kwargs={"files": files})


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config)


def assert_holds_only_the_adapter(folder):
    files = folder.rglob("*.safetensors")
    keys = [key for file in files for key in load_file(file) if not key.startswith("generator/")]
    assert keys and all("lora_" in key for key in keys)


def bytes_from_other_replicas(shards):
    """What the kernel has received for this rank on its connections to other replicas' ranks."""
    received = {}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if str(descriptor.readlink()).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor.name))) as own:
                    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                    ends = own.getsockname(), own.getpeername()
                    received[ends] = struct.unpack_from("Q", info, 128)[0]  # tcpi_bytes_received
    return sum(
        received.get(ends[::-1], 0)
        for rank, theirs in enumerate(of_every_rank(list(received)))
        if rank // shards != dist.get_rank() // shards
        for ends in theirs
    )


def assert_sockets_carry_the_payload(meter, opt, shards):
    """Between two replicas a rank receives as much as it sends. The meter's own talk is counted."""
    carried, payload = meter[-1] - meter[0], opt.traffic.payload_bytes
    assert payload < carried < 1.1 * payload
