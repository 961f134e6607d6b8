"""Comparisons with equal tuning, fresh seeds and intervals."""

from simulator.studies.results import Study
from simulator.studies.running import study

__all__ = ["Study", "study"]
