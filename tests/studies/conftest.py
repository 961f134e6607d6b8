from concurrent.futures import Executor, Future

import cloudpickle
import pytest


class InTurn(Executor):
    """Runs each task at once, and remembers what it was. It is interrupted after `most`."""

    def __init__(self, most=None):
        self.tasks, self.most = [], most

    def submit(self, function, setting, choice):
        if len(self.tasks) == self.most:
            raise KeyboardInterrupt
        self.tasks.append(cloudpickle.loads(choice))
        future = Future()
        try:
            future.set_result(function(setting, choice))
        except Exception as error:
            future.set_exception(error)
        return future


@pytest.fixture(scope="session")
def in_turn():
    return InTurn
