"""The speed benchmark. Run it on an idle machine; the parts on limited links need root."""

import argparse
import os

from tabulate import tabulate

from tests.benchmarks import launches, link_use, small_steps, step_cost, time_to_loss, virtual_speed

ON_LINKS = {
    "exchange": link_use.exchange_rows,
    "late": link_use.late_rows,
    "streaming": link_use.streaming_rows,
    "time-to-loss": time_to_loss.rows,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=".peer", help="the folder with the paper's own code")
    parts = {
        "step": lambda: step_cost.rows(arguments.peer),
        "launches": launches.rows,
        "small": small_steps.rows,
        "simulator": virtual_speed.rows,
        **ON_LINKS,
    }
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.only:
        print(f"\n## {name}\n", flush=True)
        if name in ON_LINKS and os.geteuid() != 0:
            print("Not run: making network namespaces needs root.")
        else:
            print(tabulate(list(parts[name]()), "keys", "github", floatfmt=".4g"), flush=True)


if __name__ == "__main__":
    main()
