"""Real nodes that meet in a folder, or in a bucket of a real S3 server."""

import random
import signal
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import detonation as dt
from detonation.backend.elastic import rank_state
from detonation.backend.elastic.bucket import journal, link, store, uploader
from detonation.backend.elastic.records import Quorum
from tests.elastic import faults
from tests.elastic.scenarios import assert_replayed, beside_the_others, scripted
from tests.elastic.test_real_nodes import EVERY_STEP, LOCAL_STEPS
from tests.support.elastic import s3
from tests.support.elastic.cluster import BucketCluster, until
from tests.support.ranks import run_on

SPARSE = "sparseloco:period=4,topk=8,chunk=8,wire=fp32"
needs_s3 = pytest.mark.skipif(not s3.WEED, reason="the tests on S3 need SeaweedFS's weed command")


def objects(folder, kind):
    return sorted((folder / "run" / store.FOLDER / kind).glob("*"))


def changes_of(result):
    """Without the quorums that only store a state."""
    steps = zip(result["members"], result["members"][1:], strict=False)
    return [now for last, now in steps if now[1] != last[1] or now[2]]


def watch_the_hand_over(file):
    """A newcomer notes the bytes that members had to pass it while they waited."""
    in_buckets = rank_state.in_buckets

    def noting(tensors, *arguments):
        with file.open("a") as lines:
            lines.write(f"{sum(tensor.nbytes for tensor in tensors)}\n")
        in_buckets(tensors, *arguments)

    rank_state.in_buckets = noting


def lose_one_and_gain_one(folder, schemes, shards, **options):
    """Returns the bytes that the newcomer could not take from the journal."""
    options |= {"before_step": scripted({6: faults.evaluate, (9, 1): faults.die}), "pace": 0.15}
    with BucketCluster(folder, schemes, shards=shards, log=folder / "log", **options) as cluster:
        first, _, last = (cluster.start(founders=3, node=node) for node in range(3))
        first.reaches(14, count=2)
        watch = partial(watch_the_hand_over, folder / "passed")
        newcomer = cluster.start(seed=1, node=3, before_step=None, before_joining=watch)
        newcomer.reaches()
        results = cluster.finish(first, last, newcomer, more=10)
    members = results[0]["members"]
    (_, stayed, _), (_, nodes, joined, sources) = changes_of(results[0])
    assert (stayed, nodes, joined, len(sources)) == ((0, 2), (0, 2, 3), (3,), 1)
    assert_replayed(cluster, results, members)
    assert all(map(torch.equal, cluster.replay(folder / "log"), cluster.replay(members)))
    assert [event["step"] for event in first.steps] == list(range(cluster.steps))
    return sum(map(int, (folder / "passed").read_text().split()))


def keeps_equal(scheme):
    return not any(kind in scheme for kind in ("gossip", "eager", "nosync"))


@needs_s3
@beside_the_others
def test_a_run_on_s3_goes_through_throttling_an_outage_a_kill_and_a_join(folder):
    with s3.seaweed(folder / "s3") as port, s3.Proxy(port) as proxy:
        place = {"address": "s3://runs/storm", "environment": s3.settings("127.0.0.1", proxy.port)}
        with BucketCluster(folder, SPARSE, **place, timeout=8, log=folder / "log") as cluster:
            proxy.fault = s3.now_and_then(random.Random(0))
            stayer, victim = cluster.found(2)
            stayer.reaches(10, count=2)
            proxy.fault = lambda request: 500
            time.sleep(4)
            proxy.fault = lambda request: None
            stayer.reaches(stayer.step + 8, count=2)
            victim.kill()
            newcomer = cluster.start(seed=1)
            newcomer.reaches(count=2)
            stayer.reaches(count=2, after=newcomer.steps[0]["at"])
            results = cluster.finish(stayer, newcomer, more=12)
    assert sum(len(change[2]) for change in results[0]["members"]) == 1
    assert_replayed(cluster, results, results[0]["members"])
    written = stayer.errors + newcomer.errors + (folder / "log").read_text()
    assert not any(word in written for word in (s3.KEY, s3.SECRET, f":{proxy.port}"))


@beside_the_others
def test_a_newcomer_takes_all_that_members_keep_equal_from_the_journal(folder):
    schemes = list(filter(keeps_equal, EVERY_STEP + LOCAL_STEPS))
    assert lose_one_and_gain_one(folder, schemes, 1, accumulate=[3, 1, 2, 1]) == 0


@beside_the_others
def test_sharded_nodes_that_take_local_steps_hand_over_what_they_do_not_keep_equal(folder):
    assert lose_one_and_gain_one(folder, LOCAL_STEPS, 2, offload=True) > 0


@beside_the_others
def test_a_run_outlives_all_its_nodes_and_a_lone_one_keeps_the_journal(folder):
    schemes = [SPARSE, "diloco:period=4,delay=2,outer=sgd", "gossip:period=4"]
    with BucketCluster(folder, schemes, state={"epoch": 7}) as cluster:
        alone = cluster.start(before_step=scripted({24: note_the_anchors, 25: faults.die}))
        alone.ends()
        again = cluster.start(seed=1, state={}, after_joining=note_the_anchors)
        again.reaches()
        other = cluster.start(seed=2, state={})
        other.reaches()
        first, second = cluster.finish(again, other, more=10)
    before, after = (next(e for e in node.events if "anchors" in e) for node in (alone, again))
    assert again.steps[0]["step"] == 24 and "resumes at step 24" in again.errors
    assert (after["anchors"], after["state"]) == (before["anchors"], {"epoch": 7})
    assert all(map(torch.equal, first["shared"], second["shared"]))


def note_the_anchors(trainee):
    agreed = trainee.opt._runner.agreed_weights().values()
    frozen = trainee.model.frozen.weight.tolist()
    trainee.say(anchors=[frozen, *(anchor.tolist() for anchor in agreed)], state=trainee.state)


@beside_the_others
def test_a_node_that_misses_the_deadline_is_left_out_until_it_has_caught_up(folder):
    with BucketCluster(folder, SPARSE) as cluster:
        stayer, late = cluster.found(2)
        late.reaches(10)
        late.signal(signal.SIGSTOP)
        stayer.reaches(stayer.step + 20, count=1)
        late.signal(signal.SIGCONT)
        late.reaches(stayer.step, count=2)
        results = cluster.finish(stayer, late, more=10)
    assert "catches up from the bucket" in late.errors
    assert_replayed(cluster, results, results[0]["members"])


def spoil(how, trainee):
    """Its next message is damaged on its way into the bucket."""
    serialise = link.serialise

    def spoilt(tensors):
        link.serialise, message = serialise, tensors["message"]
        if how == "cut short":
            return serialise(tensors)[:-1]
        return serialise({"message": message[1:] if how == "wrong size" else message * torch.nan})

    link.serialise = spoilt


def lose_its_numbers(trainee):
    with torch.no_grad():
        trainee.model.branches[0][0].weight.fill_(torch.nan)


@beside_the_others
def test_a_damaged_message_is_left_out_by_all_and_its_sender_is_named(folder):
    with BucketCluster(folder, "diloco:period=4,outer=sgd") as cluster:
        nodes = [cluster.start(founders=3, node=node, before_step=obey) for node in range(3)]
        for count, how in enumerate(["cut short", "wrong size", "not finite"], start=1):
            for node in nodes:
                node.reaches(node.step + 8, count=3)
            nodes[1].file.with_suffix(".order").write_text(how)
            until(lambda: nodes[1].errors.count("catches up") == count, how)  # noqa: B023
            nodes[1].reaches(count=3, after=time.monotonic())
        nodes[1].file.with_suffix(".order").write_text("lose its numbers")
        assert "node 1 holds values that are not finite" in nodes[1].ends()
        results = cluster.finish(nodes[0], nodes[2], more=10)
    for node in (nodes[0], nodes[2]):
        assert node.errors.count("A message of node 1 is damaged") == 3
    assert_replayed(cluster, results, results[0]["members"])


def obey(trainee):
    """Before an exchange, carry out the test's order."""
    order = trainee.file.with_suffix(".order")
    if trainee.opt.steps_taken % 4 == 3 and order.exists() and (how := order.read_text()):
        order.unlink()
        lose_its_numbers(trainee) if how == "lose its numbers" else spoil(how, trainee)


@beside_the_others
def test_the_bucket_stays_small_and_its_neighbours_are_left_alone(folder):
    neighbours = [folder / "run" / "notes.txt", folder / "run-2" / store.FOLDER / "journal" / "0"]
    for file in neighbours:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    with BucketCluster(folder, "diloco:period=2", steps=140, pace=0) as cluster:
        results = [node.result() for node in cluster.found(2)]
    assert len(results[0]["members"]) > 5
    assert len(objects(folder, "states")) == 2 and len(objects(folder, "control")) == 3
    assert len(objects(folder, "journal")) <= 2 * (uploader.FEWEST_ENTRIES + 5)
    assert int(objects(folder, "messages")[0].name[:8]) >= len(results[0]["members"]) - 3
    assert [file.read_text() for file in neighbours] == ["mine"] * 2


def outcome(address, environment, scheme="diloco", steps=0, seconds=3):
    """What a lone node says when it is given this address, with its whole traceback."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for name, value in environment.items():
            patch.setenv(name, value)
        try:
            elastic = dt.Elastic(address, timeout=seconds, max_replicas=1)
            _, opt = dt.prepare(torch.nn.Linear(4, 4), scheme, elastic=elastic)
        except Exception:
            return traceback.format_exc()
        first = opt.steps_taken
        for _ in range(steps):
            opt.step()
        opt.leave()
        return " ".join([f"Began at step {first}.", *(str(each.message) for each in warned)])


def attempt(*arguments, **options):
    return run_on(1, outcome, *arguments, **options)[0]


def test_two_runs_do_not_share_a_prefix_and_a_scheme_that_always_meets_is_warned(tmp_path):
    address = (tmp_path / "a run").as_uri()
    said = attempt(address, {}, "demo", steps=5)
    assert "meets at every step" in said and "5 requests in turn" in said
    assert "holds another run, so choose another prefix: the scheme" in attempt(address, {})
    assert attempt(address, {}, "demo").startswith("Began at step 5.")


def train_with_batch_statistics(folder, steps):
    """A lone node resumes if it can, trains until `steps` and saves. Returns how it began."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    elastic = dt.Elastic((folder / "run").as_uri(), timeout=3, max_replicas=1, log=folder / "log")
    model, opt = dt.prepare(model, "diloco:period=4", elastic=elastic)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if (folder / "saves").exists():
            dt.load(folder / "saves", model, opt)
    began = opt.steps_taken, int(model[1].num_batches_tracked), [str(w.message) for w in warned]
    while opt.steps_taken < steps:
        model(torch.randn(8, 4)).pow(3).mean().backward()
        opt.step()
        opt.zero_grad()
    dt.save(folder / "saves", model, opt)
    opt.leave()
    return began


def test_a_resumed_run_takes_its_buffers_from_a_checkpoint_and_keeps_its_old_log(tmp_path):
    def run(steps):
        return run_on(1, train_with_batch_statistics, tmp_path, steps)[0]

    run(16)
    first_log = (tmp_path / "log").read_text()
    assert run(19) == (16, 16, [])
    assert (tmp_path / "log.until-16").read_text() == first_log != (tmp_path / "log").read_text()
    # The journal ends at the last exchange, three steps before this checkpoint.
    step, _, (warning,) = run(20)
    assert step == 16 and "is at step 19" in warning and "a new prefix" in warning


def test_a_damaged_state_is_refused_and_never_trained_on(tmp_path):
    address = (tmp_path / "run").as_uri()
    attempt(address, {}, "diloco:period=2", steps=6)
    (state,) = objects(tmp_path, "states")
    state.write_bytes(state.read_bytes()[:-1])
    assert "ConnectionError: cannot catch up" in attempt(address, {}, "diloco:period=2")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("s3://key:hunter2@bucket/run", "takes no key or options"),
        ("s3://bucket/run?token=hunter2", "takes no key or options"),
        ("ftp://bucket/run", "s3://bucket/run"),
        ("file://shared/run", "file:///shared/run"),
        ("file:///no/such/mount/run", "/no/such/mount, which is to hold the run's, does not exist"),
    ],
)
def test_a_bad_address_is_refused_without_repeating_a_key(address, message):
    with pytest.raises(ValueError, match=message) as error:
        dt.Elastic(address)
    assert "hunter2" not in str(error.value)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with s3.seaweed(tmp_path_factory.mktemp("s3")) as port:
        yield port


@needs_s3
@pytest.mark.parametrize(
    ("bucket", "secret", "fault", "message"),
    [
        (s3.BUCKET, "wrong-secret", None, "PermissionError: s3://runs/start refuses this node"),
        ("absent", s3.SECRET, None, "FileNotFoundError: the bucket of s3://absent/start"),
        (s3.BUCKET, s3.SECRET, 200, "ignores conditional writes"),
        (s3.BUCKET, s3.SECRET, 501, "has no conditional writes"),
        (s3.BUCKET, s3.SECRET, 503, "TimeoutError: requests to s3://runs/start fail"),
    ],
)
def test_a_store_that_cannot_serve_is_named_at_the_start(port, bucket, secret, fault, message):
    with s3.Proxy(port) as proxy:
        proxy.fault = lambda request: fault if "If-None-Match" in request.headers else None
        said = attempt(f"s3://{bucket}/start", s3.settings("127.0.0.1", proxy.port, secret))
    assert message in said
    assert not any(word in said for word in (s3.KEY, secret, f":{proxy.port}"))


def bucket_behind(proxy, prefix, monkeypatch):
    for name, value in s3.settings("127.0.0.1", proxy.port).items():
        monkeypatch.setenv(name, value)
    return store.Bucket(f"s3://{s3.BUCKET}/{prefix}", seconds=10, retry_seconds=30)


@needs_s3
def test_a_write_that_is_refused_for_meeting_another_is_repeated(port, monkeypatch):
    conflicts = [409, 409]
    with s3.Proxy(port) as proxy:
        proxy.fault = lambda request: request.command == "PUT" and conflicts and conflicts.pop()
        bucket = bucket_behind(proxy, "conflict", monkeypatch)
        assert bucket.put_if_absent("key", "first") == "first" == bucket.read("key")
        assert bucket.put_if_absent("key", "second") == "first"
    assert not conflicts


@needs_s3
@pytest.mark.parametrize("living", [[0, 1, 2, 3], [1, 3]])
def test_only_the_first_living_member_writes_an_entry(port, monkeypatch, living):
    requests = []
    quorum = Quorum("ours", "", "run", 1, "facts", {"a": 0}, ["a"], 0, True, {"a": 1.0})
    entry = journal.Entry(quorum, 4, None, "null", False)
    monkeypatch.setattr(journal, "_TURN_SECONDS", 2)
    with s3.Proxy(port) as proxy, ThreadPoolExecutor(4) as pool:
        proxy.fault = lambda request: requests.append(request.command)
        entries = journal.Journal(bucket_behind(proxy, f"turns-{living[0]}", monkeypatch), 0, 1)
        assert all(pool.map(partial(entries.append, 0, entry), living))
        assert requests.count("PUT") == 1 and entries.entry(0) == entry
        rival = entry._replace(quorum=quorum._replace(name="rival"))
        assert not any(entries.append(0, rival, replica) for replica in (0, 1))
