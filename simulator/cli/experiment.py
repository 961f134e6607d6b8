"""What `compare` and `study` train on."""

from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from simulator.cli import options
from simulator.costs import Cluster
from simulator.studies.standard import is_standard
from simulator.training.setting import STANDARD_CLUSTER
from simulator.workloads import Workload, load_workload

STANDARD = {"nodes": STANDARD_CLUSTER.nodes}
# For `lm` without a scheme: the standard model and cluster, in a short run on any text.
SHORT = {"nodes": 8, "steps": 240, "batch_size": 4, "layers": 1, "seq_len": 32, "clip_norm": 1.0}
USUAL = {"nodes": 2, "steps": 300}
MODEL_OPTIONS = ("width", "layers", "seq_len", "vocabulary")
_WORKLOAD_HELP = (
    "standard, lm, vit or seq2seq. Default: standard, or lm with -s, --data or --model."
)


def _help(text: str) -> Any:
    return typer.Option(help=text)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Its fields are the commands' shared options."""

    workload: Annotated[str | None, typer.Argument(metavar="[WORKLOAD]", help=_WORKLOAD_HELP)] = (
        None
    )
    scheme: options.Schemes = None
    data: options.Data = None
    columns: options.Columns = None
    vocabulary: options.Vocabulary = None
    token_dtype: options.TokenDtype = None
    model: Annotated[str | None, _help("For lm, a pretrained model's name or folder.")] = None
    width: Annotated[int | None, _help("Of the built-in model; a multiple of 64.")] = None
    layers: Annotated[int | None, _help("Of the built-in model.")] = None
    seq_len: Annotated[int | None, _help("Tokens in an example of text.")] = None
    nodes: Annotated[int | None, _help("Number of nodes. Default: 2, or 8 for standard.")] = None
    gpus_per_node: options.GpusPerNode = 1
    bandwidth: options.Bandwidth = "10Mbps"
    latency: options.Latency = "1ms"
    device: Annotated[str, _help("The simulated device, such as h100.")] = "cpu"
    train_on: Annotated[str, _help("Where the ranks really compute: cpu or cuda.")] = "cpu"
    steps: Annotated[int | None, _help("Default: 300, or for standard 20 tokens a weight.")] = None
    batch_size: options.BatchSize = None
    clip_norm: Annotated[float | None, _help("Each replica clips its gradient to this.")] = None
    skew: Annotated[float, _help("How far nodes' data differ, from 0 (IID) to 1 (sorted).")] = 0.0

    @property
    def name(self) -> str:
        """The workload's."""
        if self.workload is not None:
            return self.workload.lower()
        return "lm" if self.scheme or self.data or self.model else "standard"

    @property
    def is_standard(self) -> bool:
        """Whether its losses can be compared with those of our stored study."""
        reading = self._chosen(*MODEL_OPTIONS, "data", "columns", "token_dtype", "model")
        return not reading and is_standard(self.name, self.cluster(), self.training())

    def cluster(self) -> Cluster:
        return Cluster(**self._chosen("nodes", "gpus_per_node", "bandwidth", "latency", "device"))

    def load(self) -> Workload:
        chosen = self._chosen(*MODEL_OPTIONS, "columns", "token_dtype", "model")
        return load_workload(self.name, self.data, **chosen)

    def training(self) -> dict[str, Any]:
        """`train`'s options."""
        return self._chosen("steps", "batch_size", "clip_norm", "skew") | {"device": self.train_on}

    def _chosen(self, *names: str) -> dict[str, Any]:
        defaults: dict[str, Any] = USUAL
        if self.name == "standard":
            defaults = STANDARD
        elif self.name == "lm" and not self.scheme and self.model is None:
            defaults = SHORT
        values = defaults | {name: value for name, value in vars(self).items() if value is not None}
        return {name: values[name] for name in names if name in values}


takes_experiment = options.gathered(
    [options.keyword(f.name, f.type, f.default) for f in fields(Experiment)], Experiment, first=True
)
