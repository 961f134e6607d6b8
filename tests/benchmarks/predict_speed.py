"""How long `predict`, `plan` and `sweep` take: python -m tests.benchmarks.predict_speed

Each case has a new process, so that nothing is cached. Imports are timed apart.
"""

import json
import resource
import subprocess
import sys
import time

from tabulate import tabulate

SCHEMES = [
    *("full", "demo", "random", "striding", "powersgd", "diloco", "desloc", "localadam"),
    *("diloco:fragments=8,delay=5", "diloco:compress=demo(topk=64)"),
]
GRID = {
    "nodes": [2**power for power in range(1, 11)],
    "bandwidth": [f"{10 * 1.6**power} Mbps" for power in range(20)],
    "latency": ["0.1 ms", "1 ms", "10 ms", "30 ms", "100 ms"],
}


def predict_70b(scheme):
    return lambda sim: sim.predict("llama-70b", scheme, sim.Cluster(nodes=1024, gpus_per_node=8))


def plan_70b(**sites):
    options = {"nodes": 1000, "gpus_per_node": 8, "gpu_hour_price": 2.5, "node_mtbf": "2000 h"}
    return lambda sim: sim.plan("llama-70b", sim.Cluster(**options, **sites), total_tokens="2T")


def sweep(model, **grid):
    return lambda sim: sim.sweep(model, SCHEMES, gpus_per_node=8, **grid)


CASES = {
    **{f"predict, 70B on 1,024 nodes, {s}": predict_70b(s) for s in ("demo", SCHEMES[-1])},
    "plan, 70B on 1,000 nodes": plan_70b(),
    "plan, 70B on 1,000 nodes at 10 sites": plan_70b(
        sites=10, wan_bandwidth="10 Gbps", wan_latency="40 ms"
    ),
    "sweep, 1B, 10 schemes x 1,000 clusters": sweep("olmo-1b", **GRID),
    "sweep, 70B, 10 schemes x 1,000 node counts": sweep("llama-70b", nodes=range(1, 1001)),
}


def clock_and_megabytes():
    return time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(case):
    start, _ = clock_and_megabytes()
    import simulator

    imported, before = clock_and_megabytes()
    CASES[case](simulator)
    end, after = clock_and_megabytes()
    return [case, imported - start, end - imported, after - before]


def main():
    commands = ([sys.executable, "-m", __spec__.name, case] for case in CASES)
    rows = [json.loads(subprocess.check_output(command)) for command in commands]
    headers = ["case", "imports (s)", "the call (s)", "MB beyond the imports"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=("", ".2f", ".2f", ".0f")))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        main()
