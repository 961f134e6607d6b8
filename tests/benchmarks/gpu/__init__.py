"""`make gpu` checks and times the backend on this machine's GPU, or rehearses on its CPU.

`parts` lists the work. `runner` gives each part a process and a time limit, and `worker` is that
process. A part sends its rows through `records` as it finishes them, and `report` shows them.
The parts themselves are in `machine`, `kit`, `checks`, `timings` and `predictions`. Only they
import torch, so nothing that a GPU does can stop the report.
"""
