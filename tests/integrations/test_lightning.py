"""Lightning's `Trainer` on real ranks."""

import signal
from datetime import timedelta
from fractions import Fraction
from functools import partial

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
)
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import detonation as dt
from detonation.integrations.lightning import Strategy
from tests.integrations import harness
from tests.integrations.harness import (
    ACCUMULATE,
    EXAMPLES,
    STEPS,
    each_mesh,
    each_scheme_and_mesh,
    final_weights,
    gpt2,
    on_two_replicas,
)
from tests.support.ranks import of_every_rank, on_ranks
from tests.support.toys import assert_same, snapshot, weights

plain_loop = partial(harness.plain_loop, clips_by_group=True)


class Module(lightning.LightningModule):
    def __init__(self, dropout=0.0, seed=0):
        super().__init__()
        self.net = gpt2(dropout, seed)

    def training_step(self, batch):
        return self.net(**batch).loss

    def validation_step(self, batch):
        self.log("val_loss", self.net(**batch).loss, sync_dist=True, batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        opt = torch.optim.AdamW(harness.decay_groups(self), harness.LR)
        return [opt], [{"scheduler": harness.schedule(opt), "interval": "step"}]


def trainer_for(scheme, shards, callbacks=(), **changes):
    usual = {"max_steps": STEPS, "accumulate_grad_batches": ACCUMULATE}
    usual |= {"gradient_clip_val": harness.CLIP, "logger": False, "enable_progress_bar": False}
    usual |= {"enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks)}
    usual |= {"accelerator": "cpu", "devices": shards, "num_nodes": 2}
    usual |= {"strategy": scheme and Strategy(scheme), "enable_model_summary": False}
    return lightning.Trainer(callbacks=list(callbacks), **usual | changes)


def loader(count):
    sampler = torch.utils.data.DistributedSampler(EXAMPLES[:count], shuffle=False)
    return DataLoader(EXAMPLES, sampler=sampler)


@each_scheme_and_mesh(turn=1)
@on_two_replicas
def test_it_trains_as_a_plain_loop_and_validates_and_exports_the_mean(scheme, shards, tmp_path):
    model, opt = plain_loop(scheme, shards)
    module, trainer = Module(), trainer_for(scheme, shards, val_check_interval=4)
    trainer.fit(module, loader(64), loader(8))
    assert_same(weights(module.net), final_weights(model, opt))
    assert trainer.optimizers[0].mesh.shape == (2, shards)
    assert trainer.logged_metrics["payload_bytes"] == opt.traffic.payload_bytes
    assert trainer.logged_metrics["wait_seconds"] > 0

    mean, loss = harness.mean_weights_and_loss(model, opt)
    for evaluate in (trainer.validate, trainer_for(scheme, shards).test):
        (result,) = evaluate(module, loader(8), verbose=False)
        assert result["val_loss"] == pytest.approx(loss, rel=1e-6)
    assert_same(weights(module.net), mean)
    trainer.save_checkpoint(tmp_path / "tuned.ckpt", weights_only=True)
    assert [file.name for file in tmp_path.iterdir()] == ["tuned.ckpt"]
    assert_same(weights(Module.load_from_checkpoint(tmp_path / "tuned.ckpt").net), mean)


@each_scheme_and_mesh(turn=0)
@on_two_replicas
def test_a_resumed_run_ends_bit_for_bit(scheme, shards, tmp_path):
    """Lightning finds its place in the data again only between epochs, under `max_epochs`."""
    runs = []
    for seed, checkpoint in enumerate([None, tmp_path / "0" / "epoch=0-step=4.ckpt"]):
        module, saving = Module(0.1, seed), ModelCheckpoint(tmp_path / str(seed), save_top_k=-1)
        trainer = trainer_for(scheme, shards, [saving], max_steps=-1, max_epochs=2)
        rows = loader(harness.SAVED_AT * ACCUMULATE * 2 * shards)
        trainer.fit(module, rows, ckpt_path=checkpoint)
        runs.append(snapshot(module, trainer.optimizers[0]))
    assert_same(*runs)


@harness.needs_proc
@each_scheme_and_mesh(turn=1)
@on_two_replicas
def test_the_sockets_carry_what_the_optimizer_counts(scheme, shards):
    meter = []

    def read(*arguments):
        meter.append(harness.bytes_from_other_replicas(shards))

    # At the end of training, the replicas take their mean.
    reading = LambdaCallback(on_train_start=read, on_train_epoch_end=read)
    trainer = trainer_for(scheme, shards, [reading])
    trainer.fit(Module(), loader(64))
    harness.assert_sockets_carry_the_payload(meter, trainer.optimizers[0], shards)


@each_mesh
@on_two_replicas
def test_the_best_checkpoint_is_kept_tested_and_changes_nothing(shards, tmp_path):
    # The highest loss counts as the best, so that it is an early one.
    saving = ModelCheckpoint(tmp_path, "{step}", monitor="val_loss", mode="max", save_last=True)
    module = Module()
    trainer = trainer_for("diloco:period=3", shards, [saving], val_check_interval=4)
    trainer.fit(module, loader(64), loader(8))
    assert_same(weights(module.net), final_weights(*plain_loop("diloco:period=3", shards)))
    dist.barrier()
    best = saving.best_model_path.rpartition("/")[2]
    kept = {name + ending for name in (best, "last.ckpt") for ending in ("", ".detonation")}
    assert {file.name for file in tmp_path.iterdir()} == kept
    (result,) = trainer.test(module, loader(8), ckpt_path="best", verbose=False)
    assert result["val_loss"] == saving.best_model_score


@each_mesh
@on_two_replicas
def test_bf16_mixed_and_a_second_fit(shards):
    module = Module()
    trainer_for("diloco:period=3", shards, precision="bf16-mixed").fit(module, loader(64))
    assert_same(
        weights(module.net), final_weights(*plain_loop("diloco:period=3", shards, bf16=True))
    )
    again = trainer_for("diloco:period=3", shards)
    again.fit(module, loader(64))
    assert again.optimizers[0].replicas_agree()


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.net(**batch).loss / ACCUMULATE)
        if index % ACCUMULATE == ACCUMULATE - 1:
            self.clip_gradients(self.optimizers(), harness.CLIP)
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()

    def configure_optimizers(self):
        opt = dt.Optimizer(harness.decay_groups(self), "demo", harness.LR)
        return [opt], [harness.schedule(opt)]


@each_mesh
@on_two_replicas
def test_manual_optimization_with_our_own_optimizer(shards):
    module = Manual()
    trainer = trainer_for("demo", shards, gradient_clip_val=None, accumulate_grad_batches=1)
    trainer.fit(module, loader(64))
    assert_same(weights(module.net), weights(plain_loop("demo", shards)[0]))


class TwoWeights(lightning.LightningModule):
    """Its steps use its own parameters, and its optimizer leaves one out."""

    def __init__(self):
        super().__init__()
        self.trained, self.left_out = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))

    def training_step(self, batch):
        return (self.trained + self.left_out).dot(torch.ones(2))

    def configure_optimizers(self):
        opt = torch.optim.SGD([self.trained], lr=1.0)
        parts = [lr_scheduler.ConstantLR(opt, 0.25), lr_scheduler.ExponentialLR(opt, 0.5)]
        return [opt], [
            {"scheduler": lr_scheduler.SequentialLR(opt, parts, [1]), "interval": "step"}
        ]


@each_mesh
@on_two_replicas
def test_only_the_optimizers_parameters_train_at_its_schedulers_rates(shards):
    module = TwoWeights()
    trainer = trainer_for("full:update=sgd", shards, max_steps=3, gradient_clip_val=None)
    trainer.fit(module, loader(64))
    moved = {name: values.tolist() for name, values in weights(module).items()}
    assert moved == {"trained": [-(0.25 + 1 + 0.5)] * 2, "left_out": [0, 0]}


class Lion(torch.optim.RMSprop):
    """It stands for an optimizer of another library."""

    def __init__(self, parameters, weight_decay):
        super().__init__(parameters, weight_decay=weight_decay)


def one_cycle(parameters):
    opt = torch.optim.AdamW(parameters)
    return [opt], [lr_scheduler.OneCycleLR(opt, 0.1, total_steps=9)]


@pytest.mark.parametrize(
    ("configure", "changes", "message"),
    [
        (lambda p: torch.optim.AdamW(p, betas=(0.9, 0.95)), {}, "AdamW sets betas to"),
        (lambda p: torch.optim.SGD(p, momentum=0.9), {}, "SGD sets momentum to 0.9"),
        (lambda p: torch.optim.Adam(p, weight_decay=0.1), {}, "Adam adds its weight_decay"),
        (lambda p: dt.Optimizer(p, "full"), {}, "has the scheme full, and the trainer diloco"),
        (lambda p: Lion(p, weight_decay=0.1), {}, "Lion's may not be"),
        (one_cycle, {}, "cycle_momentum=False"),
        (lambda p: None, {}, "must return one optimizer"),
        (torch.optim.AdamW, {"sync_batchnorm": True}, "sync_batchnorm cannot be used"),
    ],
)
@on_ranks(2)
def test_what_cannot_work_is_refused_by_name(configure, changes, message):
    module = Module()
    module.configure_optimizers = lambda: configure(module.parameters())
    with harness.as_under_torchrun(1), pytest.raises(ValueError, match=message):
        trainer_for("diloco", 1, **changes).fit(module, loader(64))


def test_an_option_of_ddp_is_refused_by_name():
    with pytest.raises(ValueError, match="find_unused_parameters is an option of DDP"):
        Strategy("demo", find_unused_parameters=True)


@on_ranks(2)
def test_the_usual_strategy_refuses_our_optimizer_and_points_here():
    with harness.as_under_torchrun(1), pytest.raises(RuntimeError, match=r"DDP.*\.lightning"):
        changes = {"gradient_clip_val": None, "accumulate_grad_batches": 1}
        module = Module()
        module.configure_optimizers = lambda: dt.Optimizer(module.parameters(), "demo")
        trainer_for(None, 1, strategy="ddp", **changes).fit(module, loader(64))


class Small(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)

    def training_step(self, batch):
        loss = self.head(self.backbone(batch["labels"] / 32).tanh()).square().mean()
        self.log("rank", float(self.global_rank), on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.seen = self.head.weight.tolist()

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, 0.01, weight_decay=0.1)


PLAIN = {"gradient_clip_val": None, "accumulate_grad_batches": 1}


@each_mesh
@on_two_replicas
def test_local_steps_stay_apart(shards, tmp_path):
    apart = harness.Apart(tmp_path, shards, period=5)
    watch = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: apart.after(trainer.optimizers[0])
    )
    saving = ModelCheckpoint(tmp_path, "{step}", train_time_interval=timedelta(microseconds=1))
    trainer = trainer_for(
        "diloco:period=5", shards, [watch, saving], max_time="00:01:00:00", **PLAIN
    )
    trainer.fit(Small(), loader(64))
    apart.check()
    assert saving.best_model_path.endswith("step=5.ckpt")
    assert (
        trainer.logged_metrics["rank_step"] == dist.get_rank() // shards * shards + (shards - 1) / 2
    )
    assert trainer.logged_metrics["rank_epoch"] == shards - 0.5


class Keeping(Small):
    """It steps the optimizer and the scheduler that it has built, and not Lightning's wrappers."""

    automatic_optimization = False

    def configure_optimizers(self):
        self.optimizer = super().configure_optimizers()
        self.scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        return self.optimizer

    def training_step(self, batch):
        self.optimizer.zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizer.step()
        self.scheduler.step()


@each_mesh
@on_two_replicas
def test_the_optimizer_and_scheduler_that_a_module_keeps_are_the_real_ones(shards):
    trainer = trainer_for("full", shards, max_steps=-1, max_epochs=1, **PLAIN)
    trainer.fit(module := Keeping(), loader(6 * shards))
    (opt,) = trainer.optimizers
    assert opt is module.optimizer and opt.steps_taken == 3 and opt.traffic.payload_bytes
    assert opt.param_groups[0]["lr"] == 0.01 / 8


class WithMuon(Small):
    def configure_optimizers(self):
        return torch.optim.Muon([self.backbone.weight], weight_decay=0.1)


def set_the_momentum(trainer, *_):
    trainer.optimizers[0].param_groups[0]["betas"] = (0.5, 0.9)


def step_another(trainer, module, *_):
    torch.optim.SGD(module.parameters()).step()


@on_ranks(2)
def test_what_would_do_nothing_or_part_the_replicas_is_refused_and_muon_is_not():
    with harness.as_under_torchrun(1):
        for hook, error, message in [
            (set_the_momentum, ValueError, "not betas"),
            (step_another, RuntimeError, "a SGD steps the model's weights"),
        ]:
            trainer = trainer_for("full", 1, [LambdaCallback(on_train_batch_end=hook)], **PLAIN)
            with pytest.raises(error, match=message):
                trainer.fit(Small(), loader(64))
        (trainer := trainer_for("muloco:period=2", 1, **PLAIN)).fit(WithMuon(), loader(64))
    assert trainer.optimizers[0].param_groups[0]["weight_decay"] == 0.1


def unbroken_and_resumed(scheme, shards, folder, callback):
    """Two modules after four epochs, of which the second has resumed after two."""
    modules = []
    for checkpoint in (None, folder / "0" / "epoch=1.ckpt"):
        saving = ModelCheckpoint(folder / str(len(modules)), "{epoch}", save_top_k=-1)
        changes = {"max_steps": -1, "max_epochs": 4, "num_sanity_val_steps": 0} | PLAIN
        trainer = trainer_for(scheme, shards, [callback(), saving], **changes)
        modules.append(Small())
        trainer.fit(modules[-1], loader(4 * shards), loader(4), ckpt_path=checkpoint)
    assert_same(*map(weights, modules))
    return modules[1], Small.load_from_checkpoint(folder / "1" / "epoch=3.ckpt")


@each_mesh
@on_two_replicas
def test_a_thawed_layer_has_the_optimizers_decay_and_resumes(shards, tmp_path):
    thawing = partial(BackboneFinetuning, unfreeze_backbone_at_epoch=1)
    module, _ = unbroken_and_resumed("diloco:period=3", shards, tmp_path, thawing)
    assert [group["weight_decay"] for group in module.trainer.optimizers[0].param_groups] == [
        0.1
    ] * 2
    assert (weights(module)["backbone.weight"] != weights(Small())["backbone.weight"]).any()


@on_ranks(2)
def test_an_average_of_the_weights_is_the_replicas_mean_and_resumes(tmp_path):
    averaging = partial(EMAWeightAveraging, decay=0.5)
    with harness.as_under_torchrun(1):
        module, exported = unbroken_and_resumed("diloco:period=5", 1, tmp_path, averaging)
        assert_same(weights(exported), weights(module))
        assert of_every_rank(module.seen) == [exported.head.weight.tolist()] * 2
        with pytest.raises(ValueError, match="EMAWeightAveraging cannot be used on a sharded"):
            strategy = Strategy("full", shards=2)
            trainer_for(None, 1, [averaging()], strategy=strategy).fit(Small(), loader(64))


class Hooked(Small):
    def on_train_end(self):
        self.at_the_end = self.head.weight.tolist()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = Fraction(1, 3)

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["head.bias"] = torch.tensor([100.0])


@on_ranks(2)
def test_hooks_and_monitors_see_what_they_would_under_ddp(tmp_path):
    def fit(steps, **options):
        saving = ModelCheckpoint(tmp_path, "{step}", "rank_step", every_n_train_steps=2)
        trainer = trainer_for("diloco:period=30", 1, [saving], max_steps=steps, **PLAIN)
        with pytest.warns(RuntimeWarning, match="'rank' is monitored"):
            trainer.fit(module := Hooked(), loader(64), **options)
        return module, saving

    with harness.as_under_torchrun(1):
        module, saving = fit(3)
        assert saving.best_model_score == 0.5
        assert of_every_rank(module.at_the_end) == [module.head.weight.tolist()] * 2
        assert fit(3, ckpt_path=saving.best_model_path, weights_only=False)[0].head.bias > 99
        with pytest.raises(ValueError, match="only code can rebuild"):
            trainer = trainer_for("diloco:period=30", 1, **PLAIN)
            trainer.fit(Hooked(), loader(64), ckpt_path=saving.best_model_path, weights_only=True)


def terminate_one_rank(trainer, *_):
    if (trainer.global_rank, trainer.global_step) == (1, 2):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("scheme", "step"), [("diloco:period=4", 4), ("demo:delay=1", 3)])
@on_ranks(2)
def test_sigterm_stops_all_ranks_at_one_step_where_they_save(scheme, step, tmp_path):
    saving = ModelCheckpoint(tmp_path, "{step}", save_on_exception=True)
    callbacks = [LambdaCallback(on_train_batch_end=terminate_one_rank), saving]
    with harness.as_under_torchrun(1), pytest.raises(SystemExit):
        trainer_for(scheme, 1, callbacks, **PLAIN).fit(Small(), loader(64))
    assert (tmp_path / f"step={step}.ckpt.detonation").is_dir()
