"""Reading the options that may differ from node to node, or from site to site."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from detonation.driver import whole_number
from simulator.costs.units import Bandwidth, Duration

T = TypeVar("T")


def check_sites(sites: object, nodes: int, wan_bandwidth: object, wan_latency: object) -> int:
    sites = whole_number("sites", sites, high=nodes)
    if nodes % sites:
        raise ValueError(
            f"{nodes} nodes do not divide among {sites} sites, and the backend runs only replicas"
            " of equal size"
        )
    if sites > 1 and (wan_bandwidth is None or wan_latency is None):
        raise ValueError(f"{sites} sites need a wan_bandwidth and a wan_latency between them")
    return sites


def for_each_node(
    name: str, value: Any, nodes: int, sites: int, parse: Callable[[object, str], T]
) -> T | tuple[T, ...]:
    if not _is_list(value):
        return parse(value, name)
    if len(value) != nodes and not 1 < sites == len(value):
        places = f"{nodes} nodes" + f" at {sites} sites" * (sites > 1)
        raise ValueError(
            f"{name} has {len(value)} entries for {places}; give one value, or one for each"
        )
    values = [parse(entry, name) for entry in value]
    if len(set(values)) == 1:
        return values[0]
    return tuple(own for own in values for _ in range(nodes // len(values)))


def for_each_site(sites: int, value: Any, name: str) -> Bandwidth | tuple[Bandwidth, ...]:
    if _is_list(value) and len(value) != sites:
        raise ValueError(
            f"{name} has {len(value)} entries for {sites} sites; give one value, or one for each"
        )
    return for_each_node(name, value, sites, 1, Bandwidth.parse)


def for_each_pair(sites: int, value: Any, name: str) -> Duration | tuple[tuple[Duration, ...], ...]:
    if not _is_list(value):
        return Duration.parse(value, name)
    if sites == 1 or [len(row) if _is_list(row) else 0 for row in value] != [sites] * sites:
        raise ValueError(
            f"{name} must be one value, or for several sites a matrix of {sites} x {sites}"
        )
    matrix = tuple(tuple(Duration.parse(entry, name) for entry in row) for row in value)
    if any(row[site] for site, row in enumerate(matrix)):
        raise ValueError(f"{name} must have 0 on its diagonal; inside a site, `latency` holds")
    return matrix


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | np.ndarray)
