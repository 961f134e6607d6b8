"""How far each default rate is from the best, in the standard setting, with all else at default.

python -m tests.benchmarks.default_rates
"""

from tabulate import tabulate

import simulator as sim
from simulator.cli.demo import DEMO_SCHEMES
from simulator.cli.experiment import Experiment

SETTING = Experiment()


def row(scheme):
    tuned = sim.tune(SETTING.load(), scheme, SETTING.cluster(), seeds=1, **SETTING.training())
    default = sim.default_lr(scheme)
    (at_default,) = tuned.search.query("lr == @default")["val_loss"]
    return {
        "scheme": scheme,
        "default": default,
        "best": tuned.lr,
        "loss at the default": at_default,
        "at the best": tuned.val_loss,
    }


if __name__ == "__main__":
    print(tabulate(map(row, DEMO_SCHEMES), "keys", "github", floatfmt=".4g"))
