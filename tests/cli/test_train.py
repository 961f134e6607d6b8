import json
import os
import pkgutil
import re
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

import detonation as dt
import simulator as sim
from simulator.cli import main
from simulator.launch.loop import train_rank
from simulator.launch.request import Request
from tests.support.processes import run_forked
from tests.support.ranks import run_on

TRAIN = ["-m", "simulator", "train"]
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="finds children through /proc")


@pytest.fixture
def text(tmp_path):
    file = tmp_path / "text.txt"
    file.write_text("".join(f"Line {n} holds the square {n * n}.\n" for n in range(100)))
    return file


def job(text, scheme="random:fraction=1/4", **options):
    defaults = {"workload": "lm", "data": text, "shards": 1, "batch_size": 2, "steps": 12}
    return Request(scheme=dt.parse_scheme(scheme), lr=sim.default_lr(scheme), **defaults | options)


@pytest.mark.parametrize(
    ("workload", "scheme", "options"),
    [
        ("lm", "demo:topk=128", {"steps": 30}),
        ("vit", "random:fraction=1/4", {"steps": 10, "accumulate": 2, "clip_norm": 1.0}),
        ("lm", "diloco:period=4", {"steps": 10, "accumulate": (3, 1)}),
        ("seq2seq", "diloco:period=4,delay=1", {"steps": 10, "weight_decay": 0.1, "seed": 3}),
    ],
)
def test_real_ranks_give_the_simulators_losses(workload, scheme, options, text):
    data = None if workload == "vit" else text
    real = run_on(4, train_rank, job(data, scheme, workload=workload, shards=2, **options))[0]
    cluster = sim.Cluster(nodes=2, gpus_per_node=2)
    loaded = sim.load_workload(workload, data)
    run = sim.train(loaded, scheme, cluster, batch_size=2, vmap=False, **options)
    assert real.losses[:5] == pytest.approx(list(run.history.loss[:5]), abs=1e-4)
    assert real.losses[-1] == pytest.approx(run.history.loss.iloc[-1], rel=0.02)
    assert real.val_loss == pytest.approx(run.val_loss, rel=0.02)
    assert real.payload_bytes == real.predicted_bytes == run.history.bytes.iloc[-1]
    assert real.replicas_agree


def test_a_run_resumes_on_more_nodes_but_not_on_other_data(text, tmp_path):
    first = job(text, steps=2, checkpoint=tmp_path / "run")
    losses = run_on(2, train_rank, first)[0].losses
    grown = run_on(4, train_rank, replace(first, steps=4))[0]
    assert (grown.first_step, grown.replicas, grown.losses[:2]) == (2, 4, losses)
    assert grown.payload_bytes == grown.predicted_bytes

    def refusal(changed):
        with pytest.raises(ValueError) as error:
            train_rank(changed)
        return str(error.value)

    assert "is at step 4; give at least as many" in run_on(2, refusal, first)[0]
    assert "has --seed 0, not 1" in run_on(2, refusal, replace(first, seed=1))[0]
    assert "--nodes is 3, but 2 ranks" in run_on(2, refusal, replace(first, nodes=3))[0]
    assert re.search(
        "has --lr .*, not 0.5, and has taken all",
        run_on(2, refusal, replace(first, lr=0.5, steps=4))[0],
    )

    def warnings_of(changed):
        with warnings.catch_warnings(record=True) as caught:
            train_rank(changed)
        return [str(warning.message) for warning in caught]

    (said,), others = run_on(2, warnings_of, replace(first, steps=5, clip_norm=1.0))
    assert "has --clip-norm None, not 1.0; the change holds from step 4 on" in said
    assert others == []
    text.write_text(text.read_text().upper())
    assert "has --data examples with checksum" in run_on(2, refusal, first)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpt", "unknown workload 'gpt'; choose from lm, vit, seq2seq"),
        ("-s demo:k=1", "DeMo has no option 'k'"),
        ("--nodes 0", "--nodes must be a whole number of at least 1"),
        ("--nodes 1000", "1,000 ranks need about 400 GB"),
        ("--lr -1", "lr must be a number in [0, inf)"),
        ("--schedule step", "choose from wsd, cosine"),
        ("--precision fp8", "choose from bf16, fp32"),
        ("--timeout 1e300", "--timeout must be"),
        ("--log log.json", "need --rendezvous"),
        ("--rendezvous 29400", "host:port"),
        ("--rendezvous 127.0.0.1:29400 --min-replicas 3", "from 1 to 2"),
        ("--checkpoint text.txt", "is a file"),
        ("--checkpoint text.txt/run", "is a file"),
    ],
)
def test_a_bad_option_gets_one_line(arguments, message, refusal, text):
    assert message in refusal(f"train {arguments}")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("standard", "8 ranks, 1680 steps"),
        ("standard --nodes 2 --shards 2", "4 ranks, 3360 steps"),
        ("standard --steps 5", "8 ranks, 5 steps"),
        ("lm", "2 ranks, 400 steps"),
    ],
)
def test_the_standard_setting_has_its_own_nodes_and_steps(
    arguments, expected, refusal, monkeypatch
):
    def tell(work, ranks, timeout):
        raise ValueError(f"{ranks} ranks, {work.args[0].steps} steps")

    monkeypatch.setattr("simulator.launch.team.run_on_local_ranks", tell)
    assert expected in refusal(f"train {arguments}")


@contextmanager
def running(*arguments):
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        yield process
    finally:
        process.terminate()
        process.communicate()


def ranks_once_saved(process, folder):
    while not any(folder.glob("*/manifest.json")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    listings = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for listing in listings for pid in listing.read_text().split()]


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--data absent.txt", "absent.txt"), ("--batch-size 2000000", "this machine has")],
)
def test_a_ranks_error_is_one_line(arguments, message, tmp_path):
    status, errors = run_forked(tmp_path, main, ["train", *arguments.split()])
    (line,) = errors.splitlines()
    assert status == 2
    assert line.startswith("error: ") and message in line


@pytest.mark.parametrize(
    "hanging",
    [
        "torch.distributed.init_process_group",
        "torch.distributed.new_subgroups_by_enumeration",
        "torch.Tensor.backward",
    ],
)
def test_a_rank_that_hangs_in_a_node_is_one_line(hanging, text):
    options = ["--data", text, "--nodes", 1, "--shards", 2, "--timeout", 3, "-s", "random"]
    status, errors = run_forked(text.parent, train_while_rank_1_hangs, hanging, options)
    (line,) = errors.splitlines()
    assert status == 2
    assert line.startswith("error: ") and "lost contact with another rank" in line


def train_while_rank_1_hangs(function, options):
    usual = pkgutil.resolve_name(function)

    def hang(*args, **kwargs):
        return time.sleep(600) if os.environ["LOCAL_RANK"] == "1" else usual(*args, **kwargs)

    with patch(function, hang):
        main(["train", *map(str, options)])


@needs_proc
def test_ctrl_c_leaves_no_child_and_a_checkpoint_that_resumes(text, tmp_path):
    folder = tmp_path / "run"
    options = ["--nodes", 2, "--shards", 2, "--data", text, "--batch-size", 2, "-s", "random"]
    options += ["--checkpoint", folder, "--schedule", "constant"]
    with running(*TRAIN, *options, "--save-every", 1, "--steps", 10_000) as process:
        ranks = ranks_once_saved(process, folder)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert len(ranks) == 4 and not any(map(is_running, ranks))

    with running(*TRAIN, *options, "--steps", 12) as process:
        output, errors = process.communicate()
    rows = {row[:18].strip(): row[18:].strip() for row in output.splitlines()[2:]}
    assert errors == ""
    assert int(rows["Resumed at step"]) >= 1
    assert rows["Measured payload"] == rows["Predicted payload"]
    unbroken = run_on(4, train_rank, job(text, "random", shards=2, schedule="constant"))[0]
    assert rows["Validation loss"] == f"{unbroken.val_loss:.4f}"


@needs_proc
def test_a_killed_rank_is_named_and_ends_the_others(text, tmp_path):
    folder = tmp_path / "run"
    options = ["--data", text, "-s", "random", "--checkpoint", folder, "--save-every", 1]
    with running(*TRAIN, *options, "--steps", 10_000) as process:
        ranks = ranks_once_saved(process, folder)
        os.kill(ranks[1], signal.SIGKILL)
        assert process.communicate()[1] == "error: rank 1 was killed by SIGKILL\n"
    assert not any(map(is_running, ranks))


@needs_proc
def test_torchrun_carries_a_run_through_a_killed_rank(text, tmp_path):
    folder = tmp_path / "run"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", 1]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    options = ["--data", text, "-s", "random:fraction=1/4", "--batch-size", 2, "--shards", 1]
    options += ["--steps", 40, "--checkpoint", folder, "--save-every", 4, "--timeout", 60]
    with running(*torchrun, *TRAIN, *options, "--json") as process:
        os.kill(ranks_once_saved(process, folder)[1], signal.SIGKILL)
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    result, unbroken = json.loads(output), run_on(2, train_rank, job(text, steps=40))[0]
    assert 0 < result["first_step"] < 40
    assert (result["losses"], result["val_loss"]) == (unbroken.losses, unbroken.val_loss)
