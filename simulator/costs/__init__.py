"""What a run would cost on a cluster, in bytes, seconds and memory, without running it."""

from simulator.costs.analysis.predict import Prediction, predict
from simulator.costs.calibration.fit import calibrate
from simulator.costs.hardware.cluster import Cluster, Stragglers
from simulator.costs.hardware.devices import Device

__all__ = ["Cluster", "Device", "Prediction", "Stragglers", "calibrate", "predict"]
