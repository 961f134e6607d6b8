"""Calibrate on one nccl-tests log and predict others.

    python -m tests.benchmarks.nccl_logs CALIBRATION_LOG OTHER_LOG...

Each file's name gives its nodes and GPUs a node, as in `polaris_8x4.txt`. The errors are over the
rows of 64 MiB and above, and over the smaller ones.

The manual's figures are from github.com/argonne-lcf/alcf-nccl-tests (Polaris: four A100 a node,
Slingshot, NCCL 2.21) and github.com/xxrjun/nccl-tests-cluster (H100, NCCL 2.29), with the arguments

    polaris_2x4.txt polaris_8x4.txt polaris_256x4.txt
    h100_10x1.txt h100_10x8.txt h100_1x8.txt --device h100 --link-per-gpu
"""

import argparse
import re
import statistics
from pathlib import Path

from tabulate import tabulate

import simulator as sim
from simulator.costs.calibration.logs import read_log

LARGE = 0.999 * 64 * 2**20  # nccl-tests rounds a size down to a multiple of the ranks


def mesh(path):
    found = re.search(r"(\d+)x(\d+)", path.name)
    if not found:
        raise SystemExit(f"{path.name} does not say NODESxGPUS, as in cluster_8x4.txt")
    return {"nodes": int(found[1]), "gpus_per_node": int(found[2])}


def summary(errors):
    if not errors:
        return ["", ""]
    return [f"{statistics.median(map(abs, errors)):.1%}", f"{max(errors, key=abs):+.1%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--device", default="a100-40gb")
    parser.add_argument(
        "--link-per-gpu",
        action="store_true",
        help="each GPU has its own network card, so a node's bandwidth grows with the GPUs in use",
    )
    arguments = parser.parse_args()
    fitted = sim.calibrate(arguments.logs[0], **mesh(arguments.logs[0]), device=arguments.device)
    print(f"calibrated on {arguments.logs[0].name}: {fitted}")
    table = []
    for path in arguments.logs:
        cluster = fitted.replace(**mesh(path))
        if arguments.link_per_gpu:
            cards = cluster.gpus_per_node / fitted.gpus_per_node
            cluster = cluster.replace(bandwidth=f"{cards * fitted.bandwidth} B/s")
        errors = {}
        for row in read_log(path).measurements:
            error = cluster.collective_seconds(row.kind, row.nbytes) / row.seconds - 1
            errors.setdefault(row.kind, ([], []))[row.nbytes < LARGE].append(error)
        for kind, (large, small) in errors.items():
            table.append([path.name, kind, *summary(large), *summary(small)])
    headers = ["log", "collective", "large: median", "worst", "small: median", "worst"]
    print(tabulate(table, headers, tablefmt="github"))


if __name__ == "__main__":
    main()
