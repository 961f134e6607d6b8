"""Training on virtual ranks, with real gradients and a simulated clock."""

from simulator.palette import colour
from simulator.training.ablation import plot_ablation
from simulator.training.budget import at_budget
from simulator.training.comparison import Comparison, compare
from simulator.training.groups import default_lr
from simulator.training.loop import train
from simulator.training.observers import Snapshot
from simulator.training.plots import plot_curves
from simulator.training.run import Run
from simulator.training.tuning import Tuning, tune

__all__ = [
    "Comparison",
    "Run",
    "Snapshot",
    "Tuning",
    "at_budget",
    "colour",
    "compare",
    "default_lr",
    "plot_ablation",
    "plot_curves",
    "train",
    "tune",
]
