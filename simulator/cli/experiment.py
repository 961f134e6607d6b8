"""What `compare` and `study` train on. Without a scheme, both take the demo's setting."""

from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from simulator.cli import options
from simulator.costs import Cluster
from simulator.workloads import Workload, load_workload

# Many replicas with small batches: here replicas that never talk fall far behind those that do.
DEMO = {"nodes": 8, "steps": 240, "batch_size": 4, "layers": 1, "seq_len": 32, "clip_norm": 1.0}
USUAL = {"nodes": 2, "steps": 300}


def _help(text: str) -> Any:
    return typer.Option(help=text)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Its fields are the commands' shared options."""

    workload: options.WorkloadName = "lm"
    scheme: options.Schemes = None
    data: options.Data = None
    columns: options.Columns = None
    model: Annotated[str | None, _help("For lm, a pretrained model's name or folder.")] = None
    width: Annotated[int | None, _help("Of the built-in model; a multiple of 64.")] = None
    layers: Annotated[int | None, _help("Of the built-in model.")] = None
    seq_len: Annotated[int | None, _help("Tokens in an example of text.")] = None
    nodes: Annotated[int | None, _help("Number of nodes. Default: 2, or the demo's 8.")] = None
    gpus_per_node: options.GpusPerNode = 1
    bandwidth: options.Bandwidth = "10Mbps"
    latency: options.Latency = "1ms"
    device: Annotated[str, _help("The simulated device, such as h100.")] = "cpu"
    train_on: Annotated[str, _help("Where the ranks really compute: cpu or cuda.")] = "cpu"
    steps: Annotated[int | None, _help("Optimizer steps. Default: 300, or the demo's 240.")] = None
    batch_size: options.BatchSize = None
    clip_norm: Annotated[float | None, _help("Each replica clips its gradient to this.")] = None
    skew: Annotated[float, _help("How far nodes' data differ, from 0 (IID) to 1 (sorted).")] = 0.0

    @property
    def is_demo(self) -> bool:
        return not self.scheme and self.workload == "lm" and self.model is None

    def cluster(self) -> Cluster:
        return Cluster(**self._chosen("nodes", "gpus_per_node", "bandwidth", "latency", "device"))

    def load(self) -> Workload:
        size = self._chosen("width", "layers", "seq_len")
        return load_workload(
            self.workload, self.data, columns=self.columns, model=self.model, **size
        )

    def training(self) -> dict[str, Any]:
        """`train`'s options."""
        return self._chosen("steps", "batch_size", "clip_norm", "skew") | {"device": self.train_on}

    def _chosen(self, *names: str) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        values = (DEMO if self.is_demo else USUAL) | given
        return {name: values[name] for name in names if name in values}


takes_experiment = options.gathered(
    [options.keyword(f.name, f.type, f.default) for f in fields(Experiment)], Experiment, first=True
)
