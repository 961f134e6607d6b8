"""How long an exchange through a real S3 server takes on limited links. Needs root and `weed`.

    python -m tests.benchmarks.bucket_speed

Three nodes and the server each have a namespace, and only the nodes' links are limited. An exchange
is all that a step waits for, votes included, and its figure is the mean of six rounds on node 0.
The *ideal* is the time of the bytes that a node uploads and then downloads, without headers, and of
five small requests. `predict` is given the links' rate, and the measured time of such a request.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate

import detonation as dt
import simulator as sim
from detonation.backend.elastic.bucket.store import Bucket
from detonation.driver import REQUESTS_IN_TURN
from simulator.costs.units import Bandwidth
from tests.support.elastic import s3
from tests.support.links import Links

NODES, PERIOD, ROUNDS = 3, 2, 6
# Each with its matrix's side, and what a node downloads for each byte that it uploads.
SCHEMES = {
    f"diloco:period={PERIOD},wire=bf16": (1000, 2),
    f"diloco:period={PERIOD},wire=int4": (2000, 1),
    f"sparseloco:period={PERIOD},topk=256": (2000, 2),
}
LINKS = [("10 Mbps", None), ("10 Mbps", "20 ms"), ("50 Mbps", None)]


def node(address, scheme):
    """The first two rounds and the upload of the first stored state are left out."""
    if int(os.environ.pop("RANK")) == NODES:
        return None
    for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    side, _ = SCHEMES[scheme]
    torch.manual_seed(0)
    bucket, requests = Bucket(address, 10, 10), []
    for _ in range(9):
        started = time.perf_counter()
        bucket.put(f"probes/{os.getpid()}", b"small")
        bucket.get(f"probes/{os.getpid()}")
        requests.append((time.perf_counter() - started) / 2)
    elastic = dt.Elastic(address, min_replicas=NODES, max_replicas=NODES)
    model, opt = dt.prepare(torch.nn.Linear(side, side, bias=False), scheme, elastic=elastic)
    opt._membership._uploader.is_due = lambda position: False
    waits = []
    for _ in range(2 + ROUNDS):
        waited = opt.traffic.wait_seconds
        for _ in range(PERIOD):
            model.weight.grad = torch.randn(side, side)
            opt.step()
        waits.append(opt.traffic.wait_seconds - waited)
    return statistics.mean(waits[2:]), statistics.median(requests)


def measure(links, address, scheme):
    command = [sys.executable, "-m", __spec__.name, address, scheme]
    seconds, request = json.loads(links.run(command)[0])
    side, downloads = SCHEMES[scheme]
    cluster = sim.Cluster(nodes=NODES, device="cpu", bandwidth=links.rate)
    found = sim.predict([(side, side)], scheme, cluster, route="bucket", request_seconds=request)
    moved = found.payload_bytes * PERIOD * (1 + downloads)
    if downloads == 1:  # Slices: up go R rows and one more, and down come R - 1 and R - 1.
        moved = found.payload_bytes * PERIOD * (3 * NODES - 2) / NODES
    ideal = moved / Bandwidth.parse(links.rate) + REQUESTS_IN_TURN * request
    error = found.comm_seconds * PERIOD / seconds - 1
    return [
        f"{1e3 * request:.0f} ms",
        f"{seconds:.2f} s",
        f"{seconds / ideal:.2f}",
        f"{error:+.1%}",
    ]


def main():
    rows = []
    for rate, latency in LINKS:
        with Links(NODES + 1, rate, latency=latency) as links, tempfile.TemporaryDirectory() as tmp:
            links.set_node_rate(NODES, "10 Gbps")
            with s3.seaweed(Path(tmp), links.address(NODES), links.namespace(NODES)) as port:
                os.environ.update(s3.settings(links.address(NODES), port))
                for number, scheme in enumerate(SCHEMES):
                    figures = measure(links, f"s3://{s3.BUCKET}/{number}", scheme)
                    rows.append([rate, latency, scheme, *figures])
    columns = ["Link", "Latency", "Scheme", "Request", "Exchange", "Over ideal", "Error of predict"]
    print(tabulate(rows, columns, disable_numparse=True))


if __name__ == "__main__":
    print(json.dumps(node(*sys.argv[1:]))) if sys.argv[1:] else main()
