"""One run of a study, as a task for any executor."""

import threading
import warnings
from typing import Any

import cloudpickle

from simulator.launch.pool import one_thread
from simulator.training.loop import train
from simulator.training.run_file import to_record

# A run seeds the global generators, so an executor's threads must take turns.
_ONE_AT_A_TIME = threading.Lock()


def run_task(setting: bytes, choice: bytes) -> dict[str, Any]:
    """Both hold `train`'s arguments. cloudpickle carries classes written in a notebook."""
    with _ONE_AT_A_TIME, warnings.catch_warnings(), one_thread():
        warnings.filterwarnings("ignore", ".*not finite")  # A search is meant to go too far.
        options = cloudpickle.loads(setting) | cloudpickle.loads(choice)
        return to_record(vars(train(**options, progress=False)))
