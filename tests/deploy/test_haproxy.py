"""Puts replicas behind the shipped HAProxy configuration, with dnsmasq for the headless service."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from programs import DEPLOY, PATIENCE_SECONDS, Server, fetch, free_ports, need, total, until

tensorsplice = pytest.importorskip("tensorsplice", reason="pip install ./clients/python")

NAME = "replicas.tensorsplice.test"
MAX_ROUNDS = 1_000_000


class Cluster:
    """Three replicas that share ports as pods do, each on a loopback address of its own."""

    def __init__(self, processes, folder):
        self.processes, self.hosts_file, self.replicas = processes, folder / "hosts", {}
        *self.ports, dns_port, grpc_port, status_port = free_ports(5)
        self.address, self.status = f"127.0.0.1:{grpc_port}", f"127.0.0.1:{status_port}"
        for host in ("127.0.0.2", "127.0.0.3", "127.0.0.4"):
            self.start(host)
        self.write_hosts()
        self.dns = processes.start(
            *("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"),
            *("--bind-interfaces", "--listen-address=127.0.0.1", f"--port={dns_port}"),
            *(f"--addn-hosts={self.hosts_file}", f"--local=/{NAME}/"),
        )
        env = {
            "GRPC_BIND": self.address,
            "STATUS_BIND": self.status,
            "NAMESERVER": f"127.0.0.1:{dns_port}",
            "REPLICAS_NAME": NAME,
            "REPLICA_PORT": str(self.ports[0]),
            "REPLICA_METRICS_PORT": str(self.ports[1]),
        }
        configuration = DEPLOY / "kubernetes/base/haproxy.cfg"
        proxy = processes.start("haproxy", "-dW", "-db", "-f", configuration, env=env)
        processes.until(proxy, "three replicas", lambda: self.replicas_up() == 3)

    def start(self, host):
        flags = ["--device", "cpu", "--workers", 1]
        self.replicas[host] = Server(self.processes, *flags, host=host, ports=self.ports)
        return self.replicas[host]

    def stop(self, host):
        process = self.replicas.pop(host).process
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0

    def write_hosts(self):
        self.hosts_file.write_text("".join(f"{host} {NAME}\n" for host in self.replicas))

    def announce(self):
        self.write_hosts()
        self.dns.send_signal(signal.SIGHUP)

    def metric(self, prefix):
        return total(fetch(f"http://{self.status}/metrics"), f"haproxy_{prefix}")

    def replicas_up(self):
        """Those that have passed a health check: HAProxy takes a new one to be up before any."""
        lines = fetch(f"http://{self.status}/metrics").splitlines()
        return sum(line.endswith('state="L7OK"} 1') for line in lines)


@pytest.fixture
def cluster(processes, tmp_path):
    need("haproxy", "dnsmasq")
    return Cluster(processes, tmp_path)


def connect(cluster, **options):
    direct = {"grpc.enable_http_proxy": 0}
    return tensorsplice.Client(
        cluster.address, timeout=PATIENCE_SECONDS, channel_options=direct, **options
    )


def pieces(rows):
    return list(np.random.default_rng(rows).integers(0, 256, (2, rows, 256), dtype=np.uint8))


def test_the_calls_of_one_connection_are_shared(cluster):
    with connect(cluster, retry_for=0) as client:
        for _ in range(300):
            client.concat(pieces(1), axis=1)
    assert cluster.metric('frontend_connections_total{proxy="grpc"}') == 1
    shares = [replica.requests() for replica in cluster.replicas.values()]
    assert sum(shares) == 300
    assert min(shares) >= 75, shares


def test_the_proxy_is_ready_only_while_it_has_a_replica(cluster):
    fetch(f"http://{cluster.status}/ready")
    for host in list(cluster.replicas):
        cluster.stop(host)
    active = 'backend_active_servers{proxy="replicas"}'
    until("the health checks to fail", lambda: cluster.metric(active) == 0)
    with pytest.raises(OSError, match="503"):
        fetch(f"http://{cluster.status}/ready")


def keep_calling(client, rows, pipelined, done):
    """Checks every result until `done`. A call that fails raises."""
    inputs, deadline = pieces(rows), time.monotonic() + 3 * PATIENCE_SECONDS
    expected = np.concatenate(inputs, axis=1)
    for _ in range(MAX_ROUNDS):
        if pipelined:
            results = client.pipeline([tensorsplice.ops.concat(inputs, axis=1)] * pipelined)
        else:
            results = [client.concat(inputs, axis=1)]
        assert [np.array_equal(result, expected) for result in results] == [True] * (pipelined or 1)
        if done.is_set():
            return
        assert time.monotonic() < deadline
    pytest.fail("the load ended before the restarts did")


@pytest.mark.parametrize("subnet", ["127.0.0.", "127.0.1."], ids=["in place", "at a new address"])
def test_restarting_each_replica_under_load_fails_no_call(cluster, subnet):
    # Small calls, calls larger than HAProxy's buffers, chunked ones and pipelines.
    kinds = [(1, 0), (1, 0), (1, 0), (512, 0), (16384, 0), (1, 100)]
    done = threading.Event()
    with connect(cluster) as client, ThreadPoolExecutor(len(kinds)) as threads:
        callers = [threads.submit(keep_calling, client, *kind, done) for kind in kinds]

        def await_calls(replica):
            def is_serving():
                # A caller ends early only by failing, and this raises its error.
                assert [caller.result() for caller in callers if caller.done()] == []
                return replica.requests() >= 100

            until(f"calls to {replica.address}", is_serving)

        try:
            for host, replica in list(cluster.replicas.items()):
                await_calls(replica)
                cluster.stop(host)
                successor = cluster.start(host.replace("127.0.0.", subnet))
                cluster.announce()
                until("three replicas", lambda: cluster.replicas_up() == 3)
                await_calls(successor)
        finally:
            done.set()
        for caller in callers:
            caller.result()
