import json
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import detonation as dt
import simulator as sim
from detonation.core import plan
from simulator.costs.analysis.plan import CANDIDATES

MATRIX = [(1000, 1000)]  # 4 MB in float32
FRAMING = (1448 + 1.5 * 66) / 1448
CLUSTER = sim.Cluster(nodes=4, gpus_per_node=8, bandwidth="1 Gbps", latency="30 ms")
NO_WORK = {"compute_seconds": 0, "optimizer_seconds": 0}


def test_a_step_by_hand():
    cluster = sim.Cluster(nodes=4, bandwidth="1 MB/s", latency="10 ms")
    found = sim.predict(
        MATRIX, "full", cluster, compute_seconds="2 s", optimizer_seconds=0.5,
        batch_size=5, seq_len=100, accumulate=2, total_tokens="4M",
    )  # fmt: skip
    assert found.payload_bytes == 4e6
    assert found.inter_node_bytes == pytest.approx(6e6 * FRAMING, rel=1e-4)
    assert found.comm_seconds == pytest.approx(6 * FRAMING + 6 * 0.01, rel=1e-4)
    assert found.step_seconds == found.peak_step_seconds == pytest.approx(2.5 + found.comm_seconds)
    assert found.days == pytest.approx(1000 * found.step_seconds / 86400)
    assert found.time["latency"] == pytest.approx(0.06, rel=1e-3)


def test_an_mfu_is_the_share_of_the_peak_in_the_flops_that_torch_counts():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        inputs = torch.ones(4000, 20_000, requires_grad=True)
        nn.Linear(20_000, 50_000, bias=False)(inputs).sum().backward()
    card = sim.Device(
        name="card", tflops=100, fp32_tflops=10, memory="1 TB", memory_bandwidth="1 TB/s"
    )

    def compute(**options):
        options |= {"batch_size": 4, "seq_len": 1000, "mfu": 0.5}
        found = sim.predict([(50_000, 20_000)], "nosync", sim.Cluster(device=card), **options)
        return found.time["compute"]

    assert counter.get_total_flops() / compute() == pytest.approx(50e12)
    assert compute(precision=torch.float32) == pytest.approx(10 * compute())
    # Three micro-batches with a second forward pass each are four without.
    assert compute(accumulate=3, recompute=True) == pytest.approx(4 * compute())


@pytest.mark.parametrize("scheme", ["full", "demo", "desloc:fragments=4,delay=2", "powersgd"])
@pytest.mark.parametrize("shards", [1, 8])
def test_one_node_has_no_bytes_between_nodes(scheme, shards):
    found = sim.predict("gpt2", scheme, CLUSTER.replace(nodes=1), shards=shards)
    assert found.inter_node_bytes == found.comm_seconds == 0
    assert found.time["bandwidth"] == found.time["latency"] == 0
    assert found.time["inside the node"] > 0 or "delay" in scheme
    assert (found.payload_bytes > 0) == (shards == 1)


def test_two_ranks_on_two_nodes_follow_the_link_between_nodes_only():
    cluster = sim.Cluster(nodes=2, gpus_per_node=1)
    seconds = sim.predict("gpt2", "demo", cluster).step_seconds
    crippled = cluster.replace(intra_bandwidth="1 kbps", intra_latency="1 s")
    assert sim.predict("gpt2", "demo", crippled).step_seconds == seconds


def test_a_nodes_shards_share_its_link():
    whole, sharded = (
        sim.predict(MATRIX, "full", CLUSTER.replace(gpus_per_node=gpus)) for gpus in (1, 8)
    )
    assert sharded.payload_bytes == whole.payload_bytes / 8
    assert sharded.comm_seconds == pytest.approx(whole.comm_seconds, rel=1e-3)


def test_shards_that_span_nodes_put_fsdp_on_the_slow_link():
    cluster = sim.Cluster(nodes=2, gpus_per_node=4, latency=0)
    found = sim.predict(MATRIX, "demo", cluster, shards=8, accumulate=3)
    assert found.payload_bytes == 0
    # ZeRO-3 sends 1.5 times the bytes of data parallelism, as is well known.
    whole, sharded = (
        sim.predict(MATRIX, "full", cluster, shards=n, precision="fp32") for n in (1, 8)
    )
    assert sharded.inter_node_bytes / whole.inter_node_bytes == pytest.approx(1.5, rel=1e-3)
    once = sim.predict(MATRIX, "demo", cluster, shards=8)
    assert found.inter_node_bytes == pytest.approx(3 * once.inter_node_bytes)
    assert once.inter_node_bytes < sharded.inter_node_bytes  # Its weights travel in bf16.
    assert found.bottleneck == "bandwidth"


def test_fsdp_hides_behind_compute_until_it_is_the_longer():
    def inside(bandwidth):
        node = sim.Cluster(nodes=1, gpus_per_node=8, intra_bandwidth=bandwidth)
        return sim.predict("llama-7b", "full", node)

    assert inside("300 GB/s").utilisation > 0.9
    slow = inside("10 GB/s")
    assert inside("5 GB/s").step_seconds == pytest.approx(2 * slow.step_seconds, rel=0.02)
    assert slow.bottleneck == "inside the node"


def test_gathering_scales_with_the_nodes_and_reducing_does_not():
    def growth(scheme):
        few, many = (sim.predict("gpt2", scheme, CLUSTER.replace(nodes=n)) for n in (4, 64))
        return many.inter_node_bytes / few.inter_node_bytes

    assert growth("demo") == pytest.approx(63 / 3)
    assert growth("random") < 2 / 1.5 * 1.01


def test_encoding_hides_behind_sending_as_far_as_there_are_other_buckets():
    def exposed(shapes):
        found = sim.predict(shapes, "full", sim.Cluster(), compute_seconds=0, optimizer_seconds=0.1)
        return (found.step_seconds - found.comm_seconds) / 0.1

    bucket, crumb = (2048, 2048), (16, 2048)
    assert exposed([bucket]) == pytest.approx(1)
    assert exposed([bucket] * 4) < exposed([bucket] * 2) < 1
    assert exposed([bucket, bucket, crumb]) == pytest.approx(exposed([bucket] * 2), rel=0.01)


@pytest.mark.parametrize(("scheme", "decodes"), [("demo", True), ("full", False)])
def test_a_measured_optimizer_is_said_to_include_the_decoding(scheme, decodes):
    found = sim.predict("gpt2", scheme, sim.Cluster(), optimizer_seconds=0.1)
    assert ("decoding every replica" in str(found)) == decodes


def test_muon_pays_for_its_share_of_the_rows_and_the_arithmetic():
    node = sim.Cluster(nodes=1, gpus_per_node=4)
    sgd, muon = (
        sim.predict([(4096, 4096)] * 16, dt.NoSync(update=rule), node).time
        for rule in (dt.SGD(momentum=0.9), dt.Muon(steps=5))
    )
    with FlopCounterMode(display=False) as counter:
        weight = nn.Parameter(torch.ones(64, 64))
        weight.grad = torch.eye(64)
        torch.optim.Muon([weight], ns_steps=5).step()
    flops = counter.get_total_flops() * (4096 / 64) ** 3 * 16 / 4
    assert flops / (muon["optimizer"] - sgd["optimizer"]) == pytest.approx(67e12)  # An H100's.
    there_and_back = 2 * plan.BUCKETS_WANTED * node.collective_seconds("all_to_all", 4 * 4096**2)
    assert muon["inside the node"] - sgd["inside the node"] == pytest.approx(there_and_back)


@pytest.mark.parametrize("scheme", CANDIDATES)
def test_the_parts_add_up(scheme):
    found = sim.predict("t5-small", scheme, CLUSTER)
    assert sum(found.time.values()) == pytest.approx(found.step_seconds)
    assert sum(found.memory.values()) == pytest.approx(found.memory_bytes)
    assert found.peak_step_seconds >= found.step_seconds > found.time["compute"]


@pytest.mark.parametrize(
    ("scheme", "states"), [("full", 2), ("demo", 1), ("diloco", 4), ("diloco:delay=1", 5)]
)
def test_memory_holds_each_schemes_state_and_falls_with_the_shards(scheme, states):
    memory = sim.predict(MATRIX, scheme, CLUSTER).memory
    assert memory["weights"] == memory["gradients"] == 4e6 / 8
    assert memory["scheme state"] == states * 4e6 / 8


def test_the_activation_estimate_is_near_what_autograd_keeps():
    layers = (nn.TransformerEncoderLayer(64, 2, 256, 0.0, "gelu", norm_first=True) for _ in "ab")
    model, kept = nn.ModuleList(layers), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        nn.Sequential(*model)(torch.ones(128, 4, 64))
    measured = sum(kept.values()) - sum(parameter.nbytes for parameter in model.parameters())
    found = sim.predict(model, "full", sim.Cluster(device="cpu"), batch_size=4, seq_len=128)
    assert found.memory["activations"] == pytest.approx(measured, rel=0.1)


def test_whether_it_fits():
    crowded = sim.predict("llama-70b", "full", CLUSTER, recompute=True, batch_size=1)
    assert (crowded.fits, crowded.bottleneck) == (False, "memory")
    assert "does not fit" in str(crowded)
    assert sim.predict("llama-70b", "full", CLUSTER, recompute=True, batch_size=1, shards=32).fits


@pytest.mark.parametrize(
    ("model", "topk", "published"),
    [("olmo-300m", 8, 7.49), ("olmo-300m", 1, 0.93), ("olmo-1b", 16, 55.16), ("olmo-1b", 2, 6.89)],
)
def test_demos_published_megabytes_follow_from_our_coefficients(model, topk, published):
    coefficients = sim.predict(model, dt.DeMo(topk=topk), sim.Cluster()).payload_bytes / 5.5
    assert int(12 * coefficients / 1e4) / 100 == published  # the paper cuts off, and does not round


@pytest.mark.parametrize(
    ("replicas", "bits"), [(1, 0), (2, 2), (7, 2), (8, 8), (127, 8), (128, 64 / 7), (5000, 16)]
)
def test_a_sign_costs_the_bits_that_the_specification_gives(replicas, bits):
    found = sim.predict(MATRIX, "full:wire=sign", sim.Cluster(nodes=replicas))
    assert found.payload_bytes == pytest.approx(1e6 * bits / 8, abs=8)


def test_des_loc_sends_170_times_less_as_its_paper_says():
    full, des_loc = (sim.predict(MATRIX, s, CLUSTER) for s in ("full", "desloc:period=256"))
    assert int(full.payload_bytes / des_loc.payload_bytes) == 170


def test_a_scheme_for_each_group():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64))
    by_parameter = [{"params": model[1].parameters(), "scheme": dt.Full()}, {"params": [], "lr": 1}]
    by_pattern = [{"params": "1.*", "scheme": "full"}]
    predictions = [
        sim.predict(model, "nosync", sim.Cluster(), param_groups=by_parameter),
        sim.predict(model, "nosync", sim.Cluster(), param_groups=by_pattern),
        sim.predict(model, ["nosync", "nosync", "full", "full"], sim.Cluster()),
    ]
    assert {(p.scheme, p.payload_bytes) for p in predictions} == {("nosync + full", 4 * 128)}


def test_a_users_scheme_needs_no_cost_formula():
    @dataclass(frozen=True, kw_only=True)
    class FirstTen(dt.Selector):
        shared = True

        def count(self, size):
            return 10

        def select(self, momentum, step, tensor):
            return torch.arange(10)

    assert sim.predict(MATRIX, FirstTen(), sim.Cluster()).payload_bytes == 40


def test_it_warns_where_published_nccl_logs_disagree():
    def warnings(model, **options):
        cluster = sim.Cluster(bandwidth="400 Gbps", latency="10 us", **options)
        return [own for own in sim.predict(model, "full", cluster).assumptions if "warning" in own]

    assert not warnings([(8192, 8192)])
    assert "under 67 MB" in warnings(MATRIX)[0]
    assert "256 nodes" in warnings([(8192, 8192)], nodes=256)[0]


def test_no_work_at_all_is_not_an_error():
    assert sim.predict(MATRIX, "nosync", sim.Cluster(), **NO_WORK).step_seconds == 0


def test_it_shows_its_figures_and_assumptions():
    device = sim.Device(name="<b>", tflops=100, memory="8 GiB", memory_bandwidth="1 TB/s")
    found = sim.predict(MATRIX, "full", sim.Cluster(device=device, latency="50 ms"), mfu=0.25)
    assert "4 MB" in str(found) and "Linux's defaults" in str(found)
    assert "x 1 &lt;b&gt;" in found._repr_html_()
    assert json.loads(json.dumps(found.to_dict()))["cluster"]["device"]["name"] == "<b>"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shards": 3}, "choose from 1, 2, 4, 8, 16, 32"),
        ({"batch": 3}, "unknown option 'batch'; choose from shards"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"mfu": 40}, r"in \(0, 1\]"),
        ({"mfu": 0.4, "compute_seconds": 1}, "not both"),
        ({"compute_seconds": -1}, "compute_seconds must be"),
        ({"compute_seconds": float("nan")}, "compute_seconds must be"),
        ({"precision": "fp8"}, "choose from bf16, fp16, fp32"),
        ({"recompute": "no"}, "true or false"),
        ({"total_tokens": "lots"}, "'20B'"),
        ({"param_groups": [{"params": "nope*", "scheme": "full"}]}, "no tensor matches.*embedding"),
        ({"param_groups": [{"params": [torch.ones(1)]}]}, "the model's own"),
        ({"scheme": ["full", "demo"]}, "2 schemes for 148"),
        ({"cluster": "big"}, "must be a Cluster"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sim.predict(**{"model": "gpt2", "scheme": "full", "cluster": CLUSTER} | options)
