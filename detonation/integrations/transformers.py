"""A scheme inside Hugging Face's `Trainer`."""

import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

from detonation.backend.agreement import gather
from detonation.backend.blocks import Blocks
from detonation.backend.groups import ParamGroups, parameter_names, read_groups
from detonation.backend.optimizer import Optimizer
from detonation.backend.precision import Precision
from detonation.checkpoint.loading import load
from detonation.checkpoint.saving import save_over
from detonation.core.scheme import Scheme, parse_scheme
from detonation.integrations.accelerate import STATE_FOLDER, adopt, require_plain
from detonation.integrations.common import (
    NO_LOSS_SCALING,
    mean_state_dict,
    require_rule_has,
    take_mean,
    traffic_logs,
)

__all__ = ["Trainer"]

_OWN_RULE = "the scheme brings its own update rule"
_REFUSED = {
    "fsdp": "detonation shards the model itself, as `shards` says",
    "deepspeed": "detonation shards the model itself, as `shards` says",
    "fp16": NO_LOSS_SCALING,
    "fp16_full_eval": "it would convert the weights that the optimizer holds",
    "bf16_full_eval": "it would convert the weights that the optimizer holds; use bf16",
    "auto_find_batch_size": "a rank that ran out of memory would start again alone",
    "enable_jit_checkpoint": "all ranks must save at the same step",
    "optim_args": _OWN_RULE,
    "optim_target_modules": _OWN_RULE,
}
_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8}


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with a `scheme` between the replicas in place of DDP and AdamW.

    Evaluation and `save_model` see the replicas' mean, and every rank must call them. The logs gain
    `payload_bytes` and `wait_seconds`. The model is sharded in place when training begins.

    Each rank averages its loss over its own tokens, as under `average_tokens_across_devices=False`.
    Replicas meet whenever the trainer logs. Nodes that share no disk need `save_on_each_node=True`.

    Args:
        scheme, shards, param_groups, blocks, precision: As for `detonation.prepare`. The rate and
            the weight decay are those of `args`, unless a group has its own.
        *args, **kwargs: Those of `transformers.Trainer`. One that cannot work is refused by name.

    To give another trainer a scheme, list this class before it:

    >>> class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer): ...
    """

    optimizer: Any

    def __init__(
        self,
        *args: Any,
        scheme: Scheme | str,
        shards: int | None = None,
        param_groups: ParamGroups | None = None,
        blocks: Blocks | None = None,
        precision: Precision | None = None,
        **kwargs: Any,
    ) -> None:
        self._scheme = parse_scheme(scheme)
        self._param_groups = None if param_groups is None else list(param_groups)
        self._options = {"shards": shards, "blocks": blocks, "precision": precision}
        super().__init__(*args, **kwargs)
        if self.optimizer or self.lr_scheduler or self.optimizer_cls_and_kwargs:
            raise ValueError(
                f"optimizers and optimizer_cls_and_kwargs cannot be used: {_OWN_RULE}; for a"
                " schedule of your own, override create_scheduler"
            )

    def create_accelerator_and_postprocess(self) -> None:
        _check_arguments(self.args, self._scheme)
        # Counting tokens across ranks would make replicas wait for each other at every step.
        self.args.average_tokens_across_devices = False
        super().create_accelerator_and_postprocess()
        require_plain(self.accelerator)

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:
            self._require_reachable_checkpoints()
            name = self.model._get_name()
            self.model_wrapped, self.optimizer = adopt(
                self.accelerator,
                self.model,
                self._scheme,
                lr=self.args.learning_rate,
                weight_decay=self.args.weight_decay,
                param_groups=self._groups(),
                timeout=self.args.ddp_timeout,
                **self._options,
            )
            # FSDP renames the class, and label smoothing knows a causal model by its name.
            self.model._get_name = lambda: name
        return self.optimizer

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._opt.consensus() if self._opt else nullcontext():
            return super().evaluation_loop(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._opt and logs.keys() & {"loss", "train_loss"}:
            logs.update(traffic_logs(self._opt))
        super().log(logs, *args, **kwargs)

    @property
    def _opt(self) -> Optimizer | None:
        return self.optimizer and self.optimizer.optimizer

    def _groups(self) -> list[dict[str, Any]]:
        """Each of the user's groups, split into what the trainer decays and what it exempts."""
        decayed = set(self.get_decay_parameter_names(self.model))
        groups = []
        for group in read_groups(self._param_groups, parameter_names(self.model), self.model):
            trained = [n for n in group["params"] if self.model.get_parameter(n).requires_grad]
            groups.append(group | {"params": [n for n in trained if n in decayed]})
            exempt = [name for name in trained if name not in decayed]
            groups.append({"weight_decay": 0.0} | group | {"params": exempt})
        return [group for group in groups if group["params"]]

    def _require_reachable_checkpoints(self) -> None:
        args = self.args
        if args.world_size == 1 or args.save_strategy == "no" or args.save_on_each_node:
            return
        with ExitStack() as stack:
            mark = None
            if args.should_save:
                mark = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.output_dir)))
            mark = gather(mark, [dist.group.WORLD])[0]
            assert mark is not None
            sees = gather(Path(args.output_dir, mark.name).exists(), [dist.group.WORLD])
        if not all(sees.values()):
            raise ValueError(
                f"the nodes do not share {args.output_dir}; set save_on_each_node=True"
            )

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """It may fit only once it is sharded. Training or evaluating moves it."""

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._opt and state_dict is None:
            state_dict = mean_state_dict(self.model, self._opt, keep=self.args.should_save)
        super()._save(output_dir, state_dict)
        if self._opt:
            self.accelerator.wait_for_everyone()  # So that any rank may read it at once.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict()}
        save_over(Path(output_dir, STATE_FOLDER), self.model, self.optimizer, extra)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Its weights are the replicas' mean. Each rank's own come with its optimizer's state."""
        if not Path(resume_from_checkpoint, STATE_FOLDER).is_dir():
            raise ValueError(
                f"{resume_from_checkpoint} has no {STATE_FOLDER} folder, so it is not a full"
                " checkpoint of this trainer; to start from its weights, use from_pretrained"
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        extra = load(Path(checkpoint, STATE_FOLDER), self.model, self.optimizer)
        self.lr_scheduler.load_state_dict(extra["scheduler"])

    def _load_best_model(self) -> None:
        self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)
        take_mean(self.model, self.optimizer)  # That is what was evaluated.


def _check_arguments(args: Any, scheme: Scheme) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"{name} cannot be used: {reason}")
    if args.optim not in ("adamw_torch", "adamw_torch_fused"):
        raise ValueError(f"optim={args.optim.value} cannot be used: {_OWN_RULE}")
    if args.save_only_model and args.load_best_model_at_end:
        raise ValueError("load_best_model_at_end needs full checkpoints; turn save_only_model off")
    if args.n_gpu > 1:
        raise ValueError(f"this process sees {args.n_gpu} GPUs; start one for each, with torchrun")
    adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    changed = {name: value for name, value in adam.items() if value != _ADAM[name]}
    require_rule_has(scheme, changed, "adam_beta1, adam_beta2 or adam_epsilon")
