"""This script is a part's process. It takes the part's function, and the options as JSON."""

import json
import pkgutil
import sys
from types import SimpleNamespace

from tests.benchmarks.gpu import records


def main(function, options):
    try:
        pkgutil.resolve_name(function)(SimpleNamespace(**json.loads(options)))
    except records.Skipped as reason:
        records.send("skipped", str(reason))


if __name__ == "__main__":
    main(*sys.argv[1:])
