"""This package holds the cost model's public functions: `predict`, `sweep`, `plan`, `timeline`.

Start at `predict.py`, which prices one job. It takes its figures from `outcome.py`, its caveats
from `assumptions.py`, and a summary of nodes that differ from `kinds.py`. `measured.py` compares a
prediction with a real run's metrics.

`sweep.py` predicts a whole grid, which `batches.py` prices as arrays and `plots.py` draws.
`plan.py` recommends a scheme: `advice.py` searches for settings and chooses one, `launch.py` writes
the commands that start it, and `plan_notes.py` explains the result. A sweep and a plan are both the
DataFrame of `table.py`. `timeline.py` shows what happens within each step.
"""
