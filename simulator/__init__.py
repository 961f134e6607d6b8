"""What would happen on that cluster: loss, bytes, seconds and memory.

The names below are the public interface, with the adapters in `simulator.verification`.
"""

from simulator.costs import (
    Cluster,
    Device,
    Prediction,
    Stragglers,
    Timeline,
    calibrate,
    plan,
    plot_fastest,
    plot_sweep,
    predict,
    sweep,
    timeline,
)
from simulator.studies import Grid, Study, study, study_grid
from simulator.training import (
    Comparison,
    Run,
    Snapshot,
    Tuning,
    at_budget,
    colour,
    compare,
    default_lr,
    plot_ablation,
    plot_curves,
    train,
    tune,
)
from simulator.training.churn import Churn
from simulator.workloads import Workload, load_workload

__all__ = [
    "Churn",
    "Cluster",
    "Comparison",
    "Device",
    "Grid",
    "Prediction",
    "Run",
    "Snapshot",
    "Stragglers",
    "Study",
    "Timeline",
    "Tuning",
    "Workload",
    "at_budget",
    "calibrate",
    "colour",
    "compare",
    "default_lr",
    "load_workload",
    "plan",
    "plot_ablation",
    "plot_curves",
    "plot_fastest",
    "plot_sweep",
    "predict",
    "study",
    "study_grid",
    "sweep",
    "timeline",
    "train",
    "tune",
]
