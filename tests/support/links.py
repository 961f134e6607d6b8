"""Several nodes on one machine, joined by links of a chosen rate. Needs root and iproute2.

    with Links(nodes=2, rate="100 Mbps") as links:
        printed = links.run([sys.executable, "-m", "some.module"])  # one string for each rank

Each node is a network namespace with a veth link to a bridge, which has a namespace of its own, so
the host's network is never touched. `tc tbf` limits each link in both directions. Ranks get
torchrun's environment variables. In a rank, `Links.current()` gives the same object, to change the
rate or read the counters without starting again.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from simulator.costs.units import Bandwidth, Duration

DEVICE = "eth0"
FIRST_PORT = 29500
# After a pause, the token bucket lets this much time's worth of bytes through at once.
BURST_SECONDS = 0.0005
# Room for all that TCP has in flight, so that the link drops nothing.
QUEUE_BYTES = 32_000_000


def _call(command):
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


class Links:
    """Every packet costs CPU time, so use `mtu=9000` at 1 Gbps on a small machine.

    With a one-way `latency`, such as "10 ms", a Python process takes the bridge's place. It keeps
    up with a few thousand packets a second.

    With `sites`, each has a bridge for its nodes. The rate and the latency are then those between
    sites, and `set_inside_rate` limits the nodes' own links.
    """

    def __init__(self, nodes, rate, *, mtu=1500, latency=None, sites=None):
        self.latency = latency and Duration.parse(latency, "latency")
        self.nodes, self.rate, self.mtu, self.sites = nodes, rate, mtu, sites
        self.prefix = f"links-{os.getpid()}-{secrets.token_hex(3)}"
        self._runs = 0

    @classmethod
    def current(cls):
        """The links that this rank was started on."""
        links = cls(0, None)
        vars(links).update(json.loads(os.environ["LINKS"]))
        return links

    def __enter__(self):
        if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
            raise SystemExit("this benchmark needs root, and iproute2's ip and tc")
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                # Being told to stop must remove the namespaces too.
                previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
                undo.callback(signal.signal, signal.SIGTERM, previous)
            switch = self._add_namespace("switch", undo)
            for bridge in ("bridge0", "bridge1"):
                _call(f"ip -n {switch} link add {bridge} type bridge")
                self._bring_up(switch, bridge)
            for site in range(self.sites or 0):
                self._add_site(site, switch)
            for node in range(self.nodes):
                self._add_node(node, switch, undo)
            for port in range(0 if self.latency else self.sites or self.nodes):
                _call(f"ip -n {switch} link set port{port} master bridge0")
            self.set_rate(self.rate)
            if self.latency:
                self._start_delay_line(switch, undo)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception):
        self._undo.close()

    def _add_namespace(self, name, undo):
        namespace = f"{self.prefix}-{name}"
        _call(f"ip netns add {namespace}")
        undo.callback(_call, f"ip netns delete {namespace}")
        return namespace

    def _add_site(self, site, switch):
        _call(f"ip -n {switch} link add site{site} type bridge")
        _call(f"ip -n {switch} link add port{site} type veth peer uplink{site}")
        _call(f"ip -n {switch} link set uplink{site} master site{site}")
        for device in ("site", "port", "uplink"):
            self._bring_up(switch, f"{device}{site}")

    def _add_node(self, node, switch, undo):
        namespace = self._add_namespace(node, undo)
        port = f"{'inside' if self.sites else 'port'}{node}"
        _call(f"ip -n {switch} link add {port} type veth peer {DEVICE} netns {namespace}")
        if self.sites:
            _call(f"ip -n {switch} link set {port} master site{node * self.sites // self.nodes}")
        _call(f"ip -n {namespace} link set lo up")
        _call(f"ip -n {namespace} address add {self.address(node)}/24 dev {DEVICE} noprefixroute")
        self._bring_up(switch, port)
        self._bring_up(namespace, DEVICE)
        # Linux's usual congestion control, whatever this host prefers.
        _call(f"ip -n {namespace} route add 10.77.0.0/24 dev {DEVICE} congctl cubic")

    def _start_delay_line(self, switch, undo):
        script = Path(__file__).with_name("delay_line.py")
        ports = self.sites or self.nodes
        command = [sys.executable, str(script), str(ports), str(float(self.latency))]
        line = subprocess.Popen(["ip", "netns", "exec", switch, *command], stdout=subprocess.PIPE)
        undo.enter_context(line)
        undo.callback(line.kill)
        if not line.stdout.readline():
            raise OSError("the delay line did not start")

    def _bring_up(self, namespace, device):
        # Without segmentation offload the counters see every packet's headers, as a wire does.
        settings = f"mtu {self.mtu} gso_max_segs 1 addrgenmode none"
        _call(f"ip -n {namespace} link set {device} {settings}")
        _call(f"ip -n {namespace} link set {device} up")

    def set_rate(self, rate):
        """Limit every site's link, or without sites every node's, to a rate such as "100 Mbps"."""
        for each in range(self.sites or self.nodes):
            near_end = ("switch", f"uplink{each}") if self.sites else (each, DEVICE)
            self._limit(rate, near_end, ("switch", f"port{each}"))

    def set_node_rate(self, node, rate):
        self._limit(rate, (node, DEVICE), ("switch", f"port{node}"))

    def keep_apart(self, nodes):
        """These nodes no longer reach each other, but still reach the rest."""
        for node in nodes:
            _call(f"ip -n {self.prefix}-switch link set port{node} type bridge_slave isolated on")

    def set_inside_rate(self, rate):
        for node in range(self.nodes):
            self._limit(rate, (node, DEVICE), ("switch", f"inside{node}"))

    def set_sending_rate(self, rate):
        """With a latency, a rate above the links' makes packets queue at the switch."""
        for node in range(self.nodes):
            self._limit(rate, (node, DEVICE))

    def _limit(self, rate, *ends):
        bytes_a_second = Bandwidth.parse(rate)
        burst = round(max(bytes_a_second * BURST_SECONDS, 1.1 * self.mtu))
        bucket = f"tbf rate {round(8 * bytes_a_second)}bit burst {burst} limit {QUEUE_BYTES}"
        for namespace, device in ends:
            _call(f"tc -n {self.prefix}-{namespace} qdisc replace dev {device} root {bucket}")

    def namespace(self, node):
        return f"{self.prefix}-{node}"

    def address(self, node):
        return f"10.77.0.{node + 1}"

    def split(self, nodes):
        """Cut these nodes off from the rest. They still reach each other. `split([])` heals."""
        for node in range(self.nodes):
            bridge = f"bridge{int(node in nodes)}"
            _call(f"ip -n {self.prefix}-switch link set port{node} master {bridge}")

    def sent_bytes(self):
        """What each node's interface has sent so far, Ethernet headers included."""
        show = f"-json -stats link show {DEVICE}"
        shown = (_call(f"ip -n {self.prefix}-{node} {show}") for node in range(self.nodes))
        return [json.loads(text)[0]["stats64"]["tx"]["bytes"] for text in shown]

    def run(self, command, *, ranks_per_node=1, timeout=600):
        """Run a command as every rank and return what each printed. One failure stops them all."""
        self._runs += 1
        with ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            processes = []
            for rank in range(self.nodes * ranks_per_node):
                process = subprocess.Popen(
                    ["ip", "netns", "exec", f"{self.prefix}-{rank // ranks_per_node}", *command],
                    env=self._environment(rank, ranks_per_node),
                    stdout=cleanup.enter_context((folder / f"{rank}.out").open("w")),
                    stderr=cleanup.enter_context((folder / f"{rank}.err").open("w")),
                )
                cleanup.callback(process.wait)
                cleanup.callback(process.kill)
                processes.append(process)
            _wait(processes, folder, timeout)
            return [(folder / f"{rank}.out").read_text() for rank in range(len(processes))]

    def _environment(self, rank, ranks_per_node):
        shared = {name: getattr(self, name) for name in ("nodes", "mtu", "prefix", "sites")}
        return os.environ | {
            "RANK": str(rank),
            "WORLD_SIZE": str(self.nodes * ranks_per_node),
            "LOCAL_RANK": str(rank % ranks_per_node),
            "LOCAL_WORLD_SIZE": str(ranks_per_node),
            "GROUP_RANK": str(rank // ranks_per_node),
            "MASTER_ADDR": self.address(0),
            "MASTER_PORT": str(FIRST_PORT + self._runs),
            "GLOO_SOCKET_IFNAME": DEVICE,
            "OMP_NUM_THREADS": "1",
            "LINKS": json.dumps(shared),
        }


def own_sent_bytes():
    """In a rank, its node's entry of `Links.sent_bytes`, quickly enough to read at every step."""
    return int(Path(f"/sys/class/net/{DEVICE}/statistics/tx_bytes").read_text())


def _wait(processes, folder, timeout):
    deadline = time.monotonic() + timeout
    while True:
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status:
                errors = (folder / f"{rank}.err").read_text()
                raise RuntimeError(f"rank {rank} ended with status {status}:\n{errors}")
        if None not in statuses:
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"the ranks did not finish in {timeout} s")
        time.sleep(0.1)
