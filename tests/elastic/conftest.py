from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from tests.elastic.scenarios import SCENARIOS


@pytest.fixture(scope="package")
def outcome_of(request, tmp_path_factory):
    """Waits for a test, and meanwhile starts the next three."""
    names = [
        item.name
        for item in request.session.items
        if item.name in SCENARIOS and not any(mark.args[0] for mark in item.iter_markers("skipif"))
    ]
    with ThreadPoolExecutor(4) as pool:

        @cache
        def started(name):
            return pool.submit(SCENARIOS[name], tmp_path_factory.mktemp("nodes"))

        def outcome(name):
            first, *_ = map(started, names[names.index(name) :][:4])
            return first.result()

        yield outcome
