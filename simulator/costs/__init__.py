"""What a run would cost on a cluster, in bytes, seconds and memory, without running it."""

from simulator.costs.analysis.plan import plan
from simulator.costs.analysis.plots import plot_fastest, plot_sweep
from simulator.costs.analysis.predict import Prediction, predict
from simulator.costs.analysis.sweep import sweep
from simulator.costs.analysis.timeline import Timeline, timeline
from simulator.costs.calibration.fit import calibrate
from simulator.costs.hardware.cluster import Cluster, Stragglers
from simulator.costs.hardware.devices import Device

__all__ = [
    "Cluster",
    "Device",
    "Prediction",
    "Stragglers",
    "Timeline",
    "calibrate",
    "plan",
    "plot_fastest",
    "plot_sweep",
    "predict",
    "sweep",
    "timeline",
]
