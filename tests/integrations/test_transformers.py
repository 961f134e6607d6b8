"""Hugging Face's `Trainer` on real ranks."""

import runpy
import shutil
from dataclasses import fields
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import detonation as dt
from detonation.integrations import versions
from detonation.integrations.transformers import Trainer
from tests.integrations import harness
from tests.integrations.harness import (
    EXAMPLES,
    ROWS,
    SAVED_AT,
    STEPS,
    each_mesh,
    each_scheme_and_mesh,
    final_weights,
    gpt2,
    mean_weights_and_loss,
    on_two_replicas,
    plain_loop,
    with_lora,
)
from tests.support.ranks import of_every_rank, on_ranks
from tests.support.toys import assert_same, snapshot, weights
from tests.training.test_hugging_face import t5

EXAMPLE = Path(__file__).parents[2] / "docs" / "guides" / "finetune.py"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three", "four"]


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    usual = {
        "max_steps": STEPS,
        "learning_rate": harness.LR,
        "warmup_steps": harness.WARM_UP,
        "weight_decay": harness.DECAY,
        "max_grad_norm": harness.CLIP,
        "gradient_accumulation_steps": harness.ACCUMULATE,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return kind(str(folder), **usual | changes)


def trainer_for(scheme, folder, model=None, kind=Trainer, options=None, **changes):
    harness.forget_accelerator()
    given = {"scheme": scheme} if scheme else {}
    given |= {"train_dataset": EXAMPLES, "eval_dataset": EXAMPLES[:8]} | (options or {})
    return kind(model or gpt2(), arguments(folder, **changes), **given)


@each_scheme_and_mesh(turn=0)
@on_two_replicas
def test_it_trains_as_a_plain_loop_and_evaluates_and_exports_the_mean(scheme, shards, tmp_path):
    model, opt = plain_loop(scheme, shards)
    trainer = trainer_for(scheme, tmp_path, eval_strategy="steps", eval_steps=2, logging_steps=1)
    trainer.train()
    assert_same(weights(trainer.model), final_weights(model, opt))
    assert trainer.optimizer.mesh.shape == (2, shards)
    logged = [entry for entry in trainer.state.log_history if "loss" in entry][-1]
    assert logged["payload_bytes"] == opt.traffic.payload_bytes
    assert logged["wait_seconds"] == trainer.optimizer.traffic.wait_seconds > 0

    mean, loss = mean_weights_and_loss(model, opt)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-6)
    trainer.save_model(tmp_path / "export")
    dist.barrier()
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert_same(weights(exported), mean)
    assert exported.lm_head.weight is exported.transformer.wte.weight


@each_scheme_and_mesh(turn=1)
@on_two_replicas
def test_a_resumed_run_ends_bit_for_bit(scheme, shards, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 3}
    saving["train_sampling_strategy"] = "random"
    unbroken = trainer_for(scheme, tmp_path, gpt2(dropout=0.1), **saving)
    unbroken.train()
    dist.barrier()
    assert sorted(p.name[-1] for p in tmp_path.iterdir()) == ["4", "6", "7"]
    resumed = trainer_for(scheme, tmp_path, gpt2(dropout=0.1, seed=1), **saving)
    resumed.train(str(tmp_path / f"checkpoint-{SAVED_AT}"))
    assert_same(*(snapshot(run.model, run.optimizer) for run in (resumed, unbroken)))


@harness.needs_proc
@each_scheme_and_mesh(turn=0)
@on_two_replicas
def test_the_sockets_carry_what_the_optimizer_counts(scheme, shards, tmp_path):
    meter = []

    class Meter(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            meter.append(harness.bytes_from_other_replicas(shards))

        on_epoch_end = on_train_begin  # At the end of training, the replicas take their mean.

    trainer = trainer_for(scheme, tmp_path, options={"callbacks": [Meter]})
    trainer.train()
    harness.assert_sockets_carry_the_payload(meter, trainer.optimizer, shards)


@each_mesh
@on_two_replicas
def test_bf16_and_activation_checkpointing(shards, tmp_path):
    known = {field.name for field in fields(transformers.TrainingArguments)}
    name = min(known & {"activation_checkpointing", "gradient_checkpointing"})  # It was renamed.
    trainer = trainer_for("diloco:period=3", tmp_path, bf16=True, **{name: True})
    types = []
    layer = trainer.model.transformer.h[0].mlp.c_fc
    layer.register_forward_hook(lambda module, inputs, output: types.append(output.dtype))
    trainer.train()
    assert types == [torch.bfloat16] * 2 * STEPS * harness.ACCUMULATE
    expected = plain_loop("diloco:period=3", shards, bf16=True)
    assert_same(weights(trainer.model), final_weights(*expected))


@each_mesh
@on_two_replicas
def test_the_best_model_is_the_mean_that_was_evaluated(shards, tmp_path):
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    best = {"load_best_model_at_end": True, "save_total_limit": 1}
    trainer = trainer_for("diloco:period=3", tmp_path, **every, **best)
    trainer.train()
    dist.barrier()
    assert trainer.state.best_global_step < STEPS
    (kept,) = tmp_path.iterdir()
    assert_same(weights(trainer.model), weights(type(gpt2()).from_pretrained(kept)))
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


@each_mesh
@on_two_replicas
def test_lora_trains_resumes_and_exports_its_adapter(shards, tmp_path):
    scheme, saving = "diloco:period=3", {"save_strategy": "steps", "save_steps": SAVED_AT}
    model, opt = plain_loop(scheme, shards, with_lora(gpt2()))
    for checkpoint in (None, str(tmp_path / f"checkpoint-{SAVED_AT}")):
        trainer = trainer_for(scheme, tmp_path, with_lora(gpt2()), **saving)
        trainer.train(checkpoint)
        assert_same(weights(trainer.model), final_weights(model, opt))
    harness.assert_holds_only_the_adapter(tmp_path / f"checkpoint-{SAVED_AT}")
    with pytest.raises(
        ValueError, match="leaves out the frozen weights, and this model has others"
    ):
        trainer_for(scheme, tmp_path, with_lora(gpt2(seed=1)), **saving).train(checkpoint)
    assert trainer.optimizer.traffic.payload_bytes == 2 * 4 * 4 * (64 + 192) / shards
    trainer.save_model(tmp_path / "adapter")
    dist.barrier()
    exported = peft.PeftModel.from_pretrained(gpt2(), tmp_path / "adapter")
    assert_same(weights(exported), mean_weights_and_loss(model, opt)[0])


@each_mesh
@on_two_replicas
def test_it_logs_what_the_usual_trainer_does_with_label_smoothing(shards, tmp_path):
    """Every rank has the same example, so that clipping each replica is clipping their mean."""
    runs, data = [], {"train_dataset": EXAMPLES[:1] * 64}
    for scheme, kind in (("full", Trainer), (None, transformers.Trainer)):
        changes = {"label_smoothing_factor": 0.1, "logging_steps": 1}
        trainer = trainer_for(scheme, tmp_path, kind=kind, options=data, **changes)
        trainer.train()
        logs = trainer.state.log_history[:STEPS]
        runs.append([log[name] for log in logs for name in ("loss", "grad_norm", "learning_rate")])
    assert runs[0] == pytest.approx(runs[1], rel=1e-4)


@each_mesh
@on_two_replicas
def test_groups_have_their_own_scheme_and_the_trainers_exemptions(shards, tmp_path):
    groups = [{"params": "*.mlp.*", "scheme": "full", "lr": 0.5}]
    trainer = trainer_for("demo", tmp_path, options={"param_groups": groups}, max_steps=1)
    trainer.train()
    found = [
        (str(group["scheme"]), group["initial_lr"], group["weight_decay"], len(group["params"]))
        for group in trainer.optimizer.param_groups
    ]
    assert found == [
        ("full", 0.5, 0.1, 2),
        ("full", 0.5, 0, 2),
        ("demo", 0.01, 0.1, 4),
        ("demo", 0.01, 0, 8),
    ]


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    pass


@each_mesh
@on_two_replicas
def test_another_trainer_generates_from_the_mean(shards, tmp_path):
    changes = {"predict_with_generate": True, "generation_max_length": 4}
    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **changes)
    trainer = Seq2SeqTrainer(t5(), args, train_dataset=EXAMPLES, scheme="diloco:period=4")
    trainer.train()
    trainer.save_model()
    dist.barrier()
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = exported.generate(harness.ROWS[:8], max_length=4)
    predicted = trainer.predict(EXAMPLES[:8])
    assert predicted.predictions[:, :4].tolist() == expected.tolist()
    loss = exported(harness.ROWS[:8], labels=harness.ROWS[:8]).loss.item()
    assert predicted.metrics["test_loss"] == pytest.approx(loss, rel=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adam_beta2": 0.95}, r"adam_beta2 .* sets betas to \(0.9, 0.95\)"),
        ({"optim": "adafactor"}, "optim=adafactor cannot be used"),
        ({"fp16": True}, "fp16 cannot be used"),
        ({"fsdp": True}, "fsdp cannot be used"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size cannot be used"),
        ({"options": {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}}, "optimizers and"),
    ],
)
@on_ranks(2)
def test_what_cannot_work_is_refused_by_name(changes, message, tmp_path):
    with harness.as_under_torchrun(1), pytest.raises(ValueError, match=message):
        trainer_for("diloco", tmp_path, **changes)


@on_ranks(2)
def test_folders_that_cannot_be_resumed_are_refused_before_training(tmp_path):
    with harness.as_under_torchrun(1):
        own = tmp_path / f"node{dist.get_rank()}"
        with pytest.raises(ValueError, match=r"do not share .*set save_on_each_node"):
            trainer_for("demo", own, save_strategy="steps").train()
        with pytest.raises(ValueError, match="has no detonation folder"):
            trainer_for("demo", own).train(str(tmp_path))

        saving = {"save_strategy": "steps", "save_steps": SAVED_AT, "save_on_each_node": True}
        runs = [trainer_for("demo", own, **saving) for _ in range(2)]
        runs[0].train()
        runs[1].train(str(own / f"checkpoint-{SAVED_AT}"))
        assert_same(*(snapshot(run.model, run.optimizer) for run in runs))


@on_ranks(2)
def test_the_usual_trainer_refuses_our_optimizer_and_points_here(tmp_path):
    with harness.as_under_torchrun(1):
        model = gpt2()
        ours = {"optimizers": (dt.Optimizer(model.parameters(), "demo"), None)}
        trainer = trainer_for(None, tmp_path, model, transformers.Trainer, ours)
        with pytest.raises(RuntimeError, match=r"DDP.*detonation.integrations.transformers"):
            trainer.train()


@each_mesh
@on_two_replicas
def test_the_fine_tuning_example_resumes_and_exports(shards, tmp_path):
    base, text, output = tmp_path / "base", tmp_path / "text.txt", tmp_path / "tuned"
    if dist.get_rank() == 0:
        words = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
        words.pad_token = None  # As GPT-2 has none.
        for part in (gpt2(), words):
            part.save_pretrained(base)
        text.write_text("one two three four " * 50, "utf-8-sig")
    dist.barrier()
    for steps in (2, 3):
        harness.forget_accelerator()
        given = [text, output, "--model", base, "--length", 8, "--steps", steps]
        with patch("sys.argv", ["finetune.py", *map(str, given)]):
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        dist.barrier()
    tuned = transformers.AutoModelForCausalLM.from_pretrained(output)
    before, after = (m.get_input_embeddings().weight for m in (gpt2(), tuned))
    assert (after - before).abs().max().item() == pytest.approx(3e-4, rel=0.01)  # 3 steps of 1e-4.


@pytest.mark.parametrize("shards", [2])
@on_two_replicas
def test_a_resumed_run_keeps_its_choice_of_rules(shards, tmp_path):
    scheme, saving = "muloco:period=3", {"save_strategy": "steps", "save_steps": SAVED_AT}
    # By shapes alone, the embeddings get Muon.
    with patch("detonation.backend.assignment.roles_in", return_value={}):
        unbroken = trainer_for(scheme, tmp_path, **saving)
        unbroken.train()
    resumed = trainer_for(scheme, tmp_path, gpt2(seed=1), **saving)
    resumed.train(str(tmp_path / f"checkpoint-{SAVED_AT}"))
    assert_same(*(snapshot(run.model, run.optimizer) for run in (resumed, unbroken)))


class AfterEachStep(transformers.TrainerCallback):
    def __init__(self, apart):
        self.apart, self.logged_at = apart, []

    def on_step_end(self, args, state, control, optimizer, **_):
        self.apart.after(optimizer)

    def on_log(self, args, state, control, **_):
        self.logged_at.append(state.global_step)


def logs_of(trainer, *names):
    return [log[name] for log in trainer.state.log_history[:STEPS] for name in ("step", *names)]


@each_mesh
@on_two_replicas
def test_local_steps_stay_apart_and_their_logs_come_late_but_whole(shards, tmp_path):
    changes = {"logging_steps": 1, "include_num_input_tokens_seen": "all"}
    watch = AfterEachStep(harness.Apart(tmp_path, shards, period=5))
    late = trainer_for("diloco:period=5", tmp_path, options={"callbacks": [watch]}, **changes)
    late.train()
    watch.apart.check()
    assert watch.logged_at == [*range(1, STEPS + 1), STEPS]
    with patch("detonation.integrations.transformers.LateLogs", return_value=None):
        (prompt := trainer_for("diloco:period=5", tmp_path, **changes)).train()
    names = "loss", "learning_rate", "epoch", "num_input_tokens_seen"
    assert logs_of(late, *names) == pytest.approx(logs_of(prompt, *names), rel=1e-6)
    assert late.state.num_input_tokens_seen == prompt.state.num_input_tokens_seen
    totals = [run.state.log_history[-1]["train_loss"] for run in (late, prompt)]
    assert totals[0] == pytest.approx(totals[1], rel=1e-6)


@pytest.mark.parametrize("scheme", ["demo:delay=1", "gossip:period=2", "nosync"])
@on_ranks(2)
def test_schemes_that_never_wait_for_all_log_every_step_too(scheme, tmp_path):
    with harness.as_under_torchrun(1):
        (trainer := trainer_for(scheme, tmp_path, logging_steps=1)).train()
    assert logs_of(trainer) == list(range(1, STEPS + 1))
    assert len({str(losses) for losses in of_every_rank(logs_of(trainer, "loss"))}) == 1


class Gathering(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.ranks = self.accelerator.gather(torch.tensor(dist.get_rank())).tolist()
        return super().compute_loss(model, inputs, *args, **kwargs)


class OwnOptimizer(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.AdamW(self.model.parameters())


class SecondOptimizer(transformers.TrainerCallback):
    def on_optimizer_step(self, *args, model, **kwargs):
        torch.optim.SGD(model.parameters()).step()


@on_ranks(2)
def test_a_users_own_code_gets_the_real_thing_or_an_error(tmp_path):
    with harness.as_under_torchrun(1):
        with pytest.warns(
            RuntimeWarning, match="test_transformers gathers over all ranks in a step"
        ):
            (trainer := trainer_for("diloco", tmp_path, kind=Gathering, max_steps=1)).train()
        assert trainer.ranks == [0, 1]
        with pytest.raises(ValueError, match="create_optimizer has built an optimizer"):
            trainer_for("diloco", tmp_path, kind=OwnOptimizer).train()
        with pytest.raises(RuntimeError, match="a SGD steps the model's weights"):
            trainer_for("diloco", tmp_path, options={"callbacks": [SecondOptimizer]}).train()
        trainer_for("muloco:rest=adamw(betas=(0.9,0.95))", tmp_path, adam_beta2=0.95)


@each_mesh
@on_two_replicas
def test_a_second_stage_goes_on_from_the_mean_of_the_first(shards, tmp_path):
    (first := trainer_for("diloco:period=3", tmp_path)).train()
    first.save_model(tmp_path / "first")
    if shards == 1:
        first.model.save_pretrained(direct := tmp_path / "direct")
        dist.barrier()
        assert_same(
            *(weights(type(gpt2()).from_pretrained(f)) for f in (direct, tmp_path / "first"))
        )
    else:
        with pytest.raises(ValueError, match=r"call trainer\.save_model on every rank"):
            first.model.save_pretrained(tmp_path / "direct")
    models = first.model, type(gpt2()).from_pretrained(tmp_path / "first")
    for model in models:
        model.loss_type = "ForCausalLM"
        trainer_for("demo", tmp_path, model, max_steps=3).train()
    assert_same(*map(weights, models))


@each_mesh
@on_two_replicas
def test_a_stream_of_uneven_files_trains_and_is_predicted_whole(shards, tmp_path):
    data = {"train_dataset": harness.stream([10, 2, 6, 3])}
    (trainer := trainer_for("diloco:period=3", tmp_path, options=data)).train()
    assert trainer.state.global_step == STEPS
    assert trainer.predict(harness.stream([10, 2, 6, 3])).label_ids.tolist() == ROWS[:21].tolist()


@on_ranks(2)
def test_after_a_kill_in_a_save_it_resumes_from_the_one_before(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3}
    with harness.as_under_torchrun(1), patch("logging.Logger.warning") as said:
        (unbroken := trainer_for("diloco:period=2", tmp_path, **saving)).train()
        dist.barrier()
        if not dist.get_rank():
            (tmp_path / "checkpoint-6" / "trainer_state.json").write_text('{"global_step": 6,')
            shutil.rmtree(tmp_path / "checkpoint-7")
        dist.barrier()
        with pytest.raises(ValueError, match="the last whole save is checkpoint-3"):
            trainer_for("diloco:period=2", tmp_path, **saving).train(str(tmp_path / "checkpoint-6"))
        (resumed := trainer_for("diloco:period=2", tmp_path, gpt2(seed=1), **saving)).train(True)
    assert_same(*(snapshot(run.model, run.optimizer) for run in (resumed, unbroken)))
    assert dist.get_rank() or "goes on from checkpoint-3" in str(said.call_args_list)


def test_an_unsupported_version_is_refused_by_name():
    too_old = patch.object(versions, "version", return_value="5.16.1")
    with too_old, pytest.raises(ImportError, match=r"transformers 5\.16\.1 is not .*>=5\.17"):
        versions.require_supported("transformers")
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert all(
        f'"{name}>={low},<{high}"' in project for name, (low, high) in versions.SUPPORTED.items()
    )


class Thawing(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, optimizer, lr_scheduler, **_):
        if state.global_step == 2:
            thawed = model.transformer.wpe.requires_grad_()
            optimizer.add_param_group({"params": [thawed.weight], "initial_lr": harness.LR})
            lr_scheduler.base_lrs.append(harness.LR)
            lr_scheduler.lr_lambdas.append(lr_scheduler.lr_lambdas[0])


@on_ranks(2)
def test_a_layer_that_a_callback_has_thawed_resumes(tmp_path):
    saving, runs = {"save_strategy": "steps", "save_steps": SAVED_AT}, []
    with harness.as_under_torchrun(1):
        for checkpoint in (None, str(tmp_path / f"checkpoint-{SAVED_AT}")):
            (model := gpt2()).transformer.wpe.requires_grad_(False)
            options = {"callbacks": [Thawing]}
            runs.append(trainer_for("diloco:period=3", tmp_path, model, options=options, **saving))
            runs[-1].train(checkpoint)
    assert_same(*(weights(run.model) for run in runs))
