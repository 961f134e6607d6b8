"""Comparisons with equal tuning, fresh seeds and intervals.

`running` checks a study's arguments and gives each scheme a `search`, whose runs the `scheduler`
hands to `workers`. A search has a `space` of settings and a `start` in it, takes its trials from
`proposals`, ends hopeless ones by `stopping`, and lengthens its last runs by `extension`.

Every result goes to the `folder`, which `identity`, `naming` and `checksums` keep from being given
to another study. `entry` reads one scheme's files back, `results` compares them, and `report`,
`tables` and `frontier` show that. `grid_running` and `grid` do the same for a series of studies.
"""

from simulator.studies.grid import Grid
from simulator.studies.grid_running import study_grid
from simulator.studies.results import Study
from simulator.studies.running import study

__all__ = ["Grid", "Study", "study", "study_grid"]
