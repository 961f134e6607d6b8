"""Keeps slow tests from running every combination of two lists."""

import os

IS_THOROUGH = os.environ.get("CONFORMANCE_PROFILE") == "thorough"


def one_in(count, cases, turn):
    """Return one in `count` of the cases, so that as many successive turns cover them all.

    With CONFORMANCE_PROFILE=thorough, every turn gets all the cases.
    """
    return list(cases) if IS_THOROUGH else list(cases)[turn % count :: count]
