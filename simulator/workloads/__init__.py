"""What gets trained: models, data, and the batches that each rank sees."""

from simulator.workloads.catalogue import load_workload
from simulator.workloads.workload import Workload

__all__ = ["Workload", "load_workload"]
