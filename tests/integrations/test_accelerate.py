"""A loop that is written with Accelerate, on real ranks."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_model
from torch.utils.data import DataLoader

import detonation as dt
from detonation.integrations.accelerate import prepare
from tests.integrations import harness
from tests.integrations.harness import (
    ACCUMULATE,
    SAVED_AT,
    STEPS,
    each_mesh,
    each_scheme_and_mesh,
    gpt2,
    on_two_replicas,
    plain_loop,
)
from tests.support.ranks import of_every_rank, on_ranks
from tests.support.toys import assert_same, snapshot, weights


class Notebook(GeneralTracker):
    name, requires_logging_directory, tracker = "notebook", False, None

    def log(self, values, step=None):
        self.last = values


class Run:
    def __init__(self, scheme, model=None, **options):
        harness.forget_accelerator()
        model, self.notebook = model or gpt2(), Notebook()
        self.accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_steps=ACCUMULATE,
            step_scheduler_with_optimizer=False,
            log_with=self.notebook,
            **options,
        )
        self.accelerator.init_trackers("test")
        self.model, self.opt, self.loader = prepare(
            self.accelerator,
            model,
            scheme,
            DataLoader(harness.EXAMPLES),
            lr=harness.LR,
            param_groups=harness.decay_groups(model),
        )
        self.scheduler = self.accelerator.prepare(harness.schedule(self.opt))

    def train(self, until):
        accelerator, done = self.accelerator, self.opt.steps_taken
        with torch.random.fork_rng():  # Starting a loader draws a number.
            batches = list(self.loader)[ACCUMULATE * done : ACCUMULATE * until]
        for batch in batches:
            with accelerator.accumulate(self.model):
                accelerator.backward(loss := self.model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(self.model.parameters(), harness.CLIP)
                self.opt.step()
                self.opt.zero_grad()
                if accelerator.sync_gradients:
                    self.scheduler.step()
                    accelerator.log({"loss": loss.item()})
        return self


@each_scheme_and_mesh(turn=0)
@on_two_replicas
def test_it_trains_as_a_plain_loop_and_exports_the_mean(scheme, shards, tmp_path):
    model, opt = plain_loop(scheme, shards)
    run = Run(scheme).train(STEPS)
    assert_same(weights(run.model), weights(model))
    if dist.get_rank() == 0:
        assert run.notebook.last["payload_bytes"] == opt.traffic.payload_bytes
        assert run.notebook.last["wait_seconds"] == run.opt.traffic.wait_seconds

    state = run.accelerator.get_state_dict(run.model)
    run.accelerator.save_model(run.model, tmp_path / "weights")
    if run.accelerator.is_main_process:
        run.accelerator.unwrap_model(run.model).save_pretrained(tmp_path, state_dict=state)
    dist.barrier()
    mean, _ = harness.mean_weights_and_loss(model, opt)
    exported = type(gpt2()).from_pretrained(tmp_path)
    assert_same(weights(exported), mean)
    load_model(bare := gpt2(), tmp_path / "weights" / "model.safetensors")
    assert_same(weights(bare), mean)


@each_scheme_and_mesh(turn=1)
@on_two_replicas
def test_a_resumed_run_ends_bit_for_bit(scheme, shards, tmp_path):
    unbroken = Run(scheme, gpt2(dropout=0.1)).train(SAVED_AT)
    unbroken.accelerator.save_state(tmp_path)
    dist.barrier()
    unbroken.train(STEPS)
    resumed = Run(scheme, gpt2(dropout=0.1, seed=1))
    resumed.accelerator.load_state(tmp_path)
    resumed.train(STEPS)
    assert_same(*(snapshot(run.model, run.opt) for run in (resumed, unbroken)))


@harness.needs_proc
@each_scheme_and_mesh(turn=0)
@on_two_replicas
def test_the_sockets_carry_what_the_optimizer_counts(scheme, shards):
    run = Run(scheme)
    meter = [harness.bytes_from_other_replicas(shards)]
    run.train(STEPS)
    meter.append(harness.bytes_from_other_replicas(shards))
    harness.assert_sockets_carry_the_payload(meter, run.opt, shards)


@each_mesh
@on_two_replicas
def test_bf16_and_our_own_checkpoints(shards, tmp_path):
    run = Run("diloco:period=3", mixed_precision="bf16").train(STEPS)
    dt.save(tmp_path, run.model, run.opt)
    expected, opt = plain_loop("diloco:period=3", shards, bf16=True)
    assert_same(weights(run.model), weights(expected))
    dt.load(tmp_path, expected, opt)


@on_ranks(2)
def test_what_cannot_work_is_refused_by_name():
    with harness.as_under_torchrun(1):
        model = gpt2()
        with pytest.raises(ValueError, match="makes its optimizer"):
            prepare(Accelerator(cpu=True), model, "demo", torch.optim.SGD(model.parameters()))
        with pytest.raises(ValueError, match="fp16 cannot be used"):
            Run("demo", mixed_precision="fp16")
    # Outside torchrun, Accelerate takes each of the two ranks to be alone.
    with (
        patch.dict(os.environ),
        pytest.raises(ValueError, match=r"runs 1 ranks on cpu, and detonation finds 2"),
    ):
        del os.environ["LOCAL_RANK"]
        Run("demo")
    harness.forget_accelerator()


@each_mesh
@on_two_replicas
def test_local_steps_stay_apart_across_epochs(shards, tmp_path):
    accelerator, apart = Accelerator(cpu=True), harness.Apart(tmp_path, shards, period=5)
    loader = DataLoader(harness.EXAMPLES[: 4 * shards], shuffle=True)
    torch.manual_seed(dist.get_rank())
    model, opt, loader = prepare(accelerator, torch.nn.Linear(8, 1), "diloco:period=5", loader)
    for _ in range(2):
        seen = []
        for batch in loader:
            accelerator.backward(model(batch["labels"].float()).sum())
            opt.step()
            apart.after(opt)
            seen += batch["labels"].tolist()
    apart.check()
    every = [row for own in of_every_rank(seen) for row in own]
    assert sorted(every) == sorted(harness.ROWS[: 4 * shards].tolist())


@each_mesh
@on_two_replicas
def test_a_stream_of_uneven_files_ends_together_and_is_gathered_whole(shards):
    accelerator = Accelerator(cpu=True)
    loader = DataLoader(harness.stream([10, 2, 6, 3]).with_format("torch"), batch_size=2)
    *_, loader = prepare(accelerator, gpt2(), "full", loader)
    rows = [row for batch in loader for row in accelerator.gather_for_metrics(batch["labels"])]
    assert torch.equal(torch.stack(rows), harness.ROWS[:21])


def fail_to_save(run, *folder):
    """As a kill would, after Accelerate has written its own files."""
    killed = patch("detonation.checkpoint.folder.Manifest.write", side_effect=OSError("killed"))
    with killed, pytest.raises(OSError, match="killed"):
        run.accelerator.save_state(*folder)


@pytest.mark.parametrize("is_numbered", [False, True])
@on_ranks(2)
def test_after_a_kill_in_a_save_it_resumes_from_the_one_before(is_numbered, tmp_path):
    def start():
        project = ProjectConfiguration(tmp_path, None, is_numbered, total_limit=1)
        return Run("diloco:period=3", harness.with_lora(gpt2(dropout=0.1)), project_config=project)

    folder = [] if is_numbered else [tmp_path / "latest"]
    with harness.as_under_torchrun(1), patch("logging.Logger.warning") as said:
        unbroken = start().train(SAVED_AT)
        unbroken.accelerator.save_state(*folder)
        harness.assert_holds_only_the_adapter(tmp_path)
        fail_to_save(unbroken.train(STEPS), *folder)
        resumed = start()
        resumed.accelerator.load_state(*folder)
        assert resumed.opt.steps_taken == resumed.scheduler.scheduler.last_epoch == SAVED_AT
        assert_same(*(snapshot(run.model, run.opt) for run in (resumed.train(STEPS), unbroken)))
        assert dist.get_rank() or "was not finished" in str(said.call_args_list)
        resumed.accelerator.save_state(*folder)
        dist.barrier()
        if is_numbered:
            assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["checkpoint_2"]
        else:
            fail_to_save(resumed, tmp_path / "later")
            with pytest.raises(ValueError, match="the last whole one beside it is latest"):
                resumed.accelerator.load_state(tmp_path / "later")


class Shuffled(torch.utils.data.IterableDataset):
    def __init__(self, batched=False):
        self.batched = batched

    def __iter__(self):
        yield from torch.randperm(8).view(-1, 2) if self.batched else torch.randperm(8)


@on_ranks(2)
def test_a_shuffled_stream_gives_every_row_once_or_a_warning():
    with harness.as_under_torchrun(1):
        loaders = DataLoader(Shuffled(), 2), DataLoader(Shuffled(batched=True), None)
        unseeded = DataLoader(harness.stream([32]).shuffle(buffer_size=32), 2)
        accelerator = Accelerator(cpu=True)
        _, _, *loaders, unseeded = prepare(accelerator, gpt2(), "full", *loaders, unseeded)
        torch.manual_seed(dist.get_rank())
        for loader in loaders:
            epochs = [torch.cat([accelerator.gather(b) for b in loader]).tolist() for _ in range(2)]
            assert (
                sorted(epochs[0]) == sorted(epochs[1]) == list(range(8)) and epochs[0] != epochs[1]
            )
        assert len(set(of_every_rank(float(torch.rand(()))))) == 2
        with pytest.warns(RuntimeWarning, match="streams begin with different rows"):
            next(iter(unseeded))


@on_ranks(2)
def test_nodes_that_share_no_disk_each_resume(tmp_path):
    with harness.as_under_torchrun(1):
        Run("demo").train(2).accelerator.save_state(own := tmp_path / str(dist.get_rank()))
        (resumed := Run("demo")).accelerator.load_state(own)
    assert resumed.scheduler.scheduler.last_epoch == 2
