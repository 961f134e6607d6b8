"""Lets the tests rehearse every part without importing torch for each."""

import json
import os

from tests.benchmarks.gpu import worker
from tests.support.processes import FORKSERVER


class ForkedPart:
    """Stands for a part's process. It is forked from a server that has already imported torch."""

    def __init__(self, part, settings, environment, log):
        arguments = part.function, json.dumps(settings), environment, log
        self.process = FORKSERVER.Process(target=run_in_fork, args=arguments)
        self.process.start()
        self.pid, self.wait = self.process.pid, self.process.join

    def poll(self):
        return self.process.exitcode


def run_in_fork(function, options, environment, log):
    os.setsid()
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    worker.main(function, options)
