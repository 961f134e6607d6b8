import gc
import os
import sys
from multiprocessing import forkserver
from pathlib import Path

import pytest
from hypothesis import settings

# The processes that tests launch import this checkout, and start faster through `sitecustomize`.
TESTS = Path(__file__).parent
PATHS = [str(TESTS.parent), str(TESTS / "support" / "startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, PATHS))

# Every run tries the same examples, however slow the machine.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

RANKS_IMPORT = ["simulator.launch.warm_up", "lightning", "peft", "transformers.trainer_seq2seq"]
RANKS_IMPORT += [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "t5", "vit")]
RANKS_IMPORT += ["trl.trainer.dpo_trainer", "trl.trainer.sft_trainer"]


def pytest_ignore_collect(collection_path):
    """Only the source has doctests, and some benchmarks cannot be imported beside the tests."""
    is_helper = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return is_helper or None


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """While xdist's workers collect, compile the kernels, or every rank would do so at once."""
    from simulator.processes import share_cores_in_turn

    share_cores_in_turn()  # The tests' ranks outnumber the cores.
    gc.freeze()  # Full collections would otherwise go through every library, again and again.
    if session.config.pluginmanager.has_plugin("dsession"):
        import torch

        import detonation as dt

        # One low-bit wire compiles the kernels of them all.
        for scheme in ("demo", "demo:update=sgd,wire=int4", "demo:chunk=4,wire=sign", "random"):
            weight = torch.zeros(8, 8, requires_grad=True)
            weight.grad = torch.eye(8)
            dt.Optimizer([weight], scheme).step()


@pytest.fixture(scope="session", autouse=True)
def trainers_are_imported_once():
    """In the server that ranks are forked from. With a GPU they might start CUDA there."""
    if "tests.integrations.harness" in sys.modules and not sys.modules["torch"].cuda.device_count():
        forkserver.set_forkserver_preload(RANKS_IMPORT)
        forkserver.ensure_running()


@pytest.fixture(scope="module", autouse=True)
def no_ranks_are_left_idle():
    """An idle gloo rank polls its sockets, which soon costs more than forking a new one."""
    yield
    if ranks := sys.modules.get("tests.support.ranks"):
        ranks.close_teams()
