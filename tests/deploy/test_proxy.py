"""Makes calls through the shipped nginx configuration, to real replicas."""

import queue
import re
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc
import numpy as np
import pytest
from cluster import DIRECT, NAME, SCRIPT, Cluster, Stock
from programs import PATIENCE_SECONDS, ROOT, Processes, need, run, total, until

tensorsplice = pytest.importorskip("tensorsplice", reason="pip install ./clients/python")

MIB = 1 << 20
MAX_ROUNDS = 1_000_000
TRITON_PYTHON = ROOT / "target/ci/triton/bin/python"
# nginx's own timeouts for a call are 60 s.
SILENT_SECONDS = 65
WATCH = "/grpc.health.v1.Health/Watch"
PROXY_MESSAGE = "the proxy got no answer from a replica"


@pytest.fixture
def cluster(processes, tmp_path):
    return Cluster(processes, tmp_path)


@pytest.fixture(scope="module")
def steady(tmp_path_factory, catalog):
    """A cluster for the tests that stop nothing. It serves the example recipes."""
    with Processes() as processes:
        yield Cluster(processes, tmp_path_factory.mktemp("steady"), *catalog)


def connect(cluster, **options):
    return tensorsplice.Client(
        cluster.address, timeout=PATIENCE_SECONDS, channel_options=DIRECT, **options
    )


def pieces(rows):
    return list(np.random.default_rng(rows).integers(0, 256, (2, rows, 256), dtype=np.uint8))


def echo(data, copies=1):
    """A request whose result is `data`, repeated."""
    tensor = {"name": "x", "dtype": "DTYPE_UINT8", "shape": [len(data)], "data": data}
    step = {"op": {"concat": {}}, "inputs": ["x"] * copies, "outputs": ["y"]}
    return {"inputs": [tensor], "program": {"steps": [step], "outputs": ["y"]}}


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value


class OpenStream:
    """A Stream call that has reached a replica, and stays open until it is finished."""

    def __init__(self, client, **options):
        self.requests = queue.Queue()
        self.replies = client.stream(iter(self.requests.get, None), **options)
        self.exchange()

    def exchange(self):
        self.requests.put({"id": 1, "run": echo(b"open")})
        assert next(self.replies).result.outputs[0].data == b"open"

    def finish(self):
        self.requests.put(None)
        assert list(self.replies) == []


@pytest.fixture(scope="module", autouse=True)
def silent_calls(tmp_path_factory):
    """A stream and a health watch, opened first so that the other tests pass the time for them."""
    pings = {"grpc.keepalive_time_ms": 1000, "grpc.http2.max_pings_without_data": 0}
    with Processes() as processes:
        cluster = Cluster(processes, tmp_path_factory.mktemp("silent"), replicas=1)
        with Stock(cluster.address, pings) as client:
            watch = client.method("grpc.health.v1.Health", "Watch")({}, timeout=None)
            next(watch)
            yield OpenStream(client, timeout=None), watch, time.monotonic()


def test_the_calls_of_one_connection_are_shared(steady):
    before, accepted = steady.requests(), steady.accepted()
    with connect(steady, retry_for=0) as client:
        # More than the 1,000 after which nginx would retire the connection.
        for _ in range(1200):
            client.concat(pieces(1), axis=1)
    # One for the client, and one to ask.
    assert steady.accepted() - accepted == 2
    shares = np.subtract(steady.requests(), before)
    assert shares.sum() == 1200
    assert shares.min() >= 300, shares


def test_a_tritonclient_stream_that_sends_without_waiting_finishes(steady, catalog):
    need(str(TRITON_PYTHON))
    script, tables = ROOT / "tests/deploy/triton_stream.py", catalog[1]
    run(TRITON_PYTHON, script, steady.address, tables, 1000, PATIENCE_SECONDS // 2)


def test_a_grpcio_stream_that_sends_without_waiting_finishes(steady):
    # In all it is more than any one message may be, and its replies outgrow its requests.
    data, finished = np.random.default_rng(1).bytes(20_000), []
    with Stock(steady.address) as client:
        for reply in client.stream({"id": n, "run": echo(data, 8)} for n in range(4000)):
            assert reply.result.outputs[0].data == data * 8, reply.error
            finished.append(reply.id)
    assert sorted(finished) == list(range(4000))


def test_the_server_alone_bounds_a_message(steady):
    data = np.random.default_rng(2).bytes(64 * MIB - 1024)
    with Stock(steady.address, {"grpc.max_receive_message_length": -1}) as client:
        assert client.run(echo(data)).outputs[0].data == data
        error = failure(client.run, echo(data + bytes(2048)))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"recipe": "absent"}, {}),
        ({"op": {"concat": {"axis": 3}}, "inputs": echo(bytes(MIB))["inputs"]}, {}),
        (echo(bytes(MIB)), {"compression": grpc.Compression.Gzip}),
        (echo(b"x"), {"metadata": [("baggage", "~" * 12_000)]}),
    ],
    ids=["an unknown recipe", "a bad axis", "gzip", "large headers"],
)
def test_a_call_ends_as_it_does_without_the_proxy(steady, fields, options):
    def outcome(address):
        with Stock(address) as client:
            call = client.run.func.future(fields, timeout=PATIENCE_SECONDS, **options)
            outputs = None if call.exception() else list(call.result().outputs)
            details = dict(call.trailing_metadata()).get("grpc-status-details-bin")
            return call.code(), call.details(), details, outputs and outputs[0].data

    assert outcome(steady.address) == outcome(steady.replicas["127.0.0.2"].address)


def test_a_stream_that_the_server_ends_first_keeps_its_status(cluster):
    with Stock(cluster.address) as client:
        stream = OpenStream(client)
        for host in list(cluster.replicas):
            cluster.stop(host)
        error = failure(next, stream.replies)
    assert error.code() == grpc.StatusCode.UNAVAILABLE
    assert b"google.rpc.ErrorInfo" in dict(error.trailing_metadata())["grpc-status-details-bin"]


def test_a_cancelled_call_ends_at_the_replica(processes, tmp_path):
    cluster = Cluster(processes, tmp_path, replicas=1)
    (replica,) = cluster.replicas.values()
    with Stock(cluster.address) as client:
        stream = OpenStream(client)
        connections = total(replica.page(), "tensorsplice_connections ")
        stream.replies.cancel()
        until("a close", lambda: total(replica.page(), "tensorsplice_connections ") < connections)


def test_calls_past_the_proxys_bound_are_unavailable(processes, tmp_path):
    bound = int(re.search(r"max_conns=(\d+)", SCRIPT.with_name("nginx.conf").read_text())[1])
    cluster = Cluster(processes, tmp_path, replicas=1)
    # Without reflection, whose call would count.
    with grpc.insecure_channel(cluster.address, list(DIRECT.items())) as channel:
        watch = partial(channel.unary_stream(WATCH), b"", timeout=PATIENCE_SECONDS)
        watches = [watch() for _ in range(bound)]
        for call in watches:
            next(call)
        error = failure(next, watch())
        assert (error.code(), error.details()) == (grpc.StatusCode.UNAVAILABLE, PROXY_MESSAGE)


def test_pings_are_answered_however_fast_they_come(steady):
    def frame(kind, flags=0, payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, flags, 0, 0, 0, 0]) + payload

    settings, ping, ack = 4, 6, 1
    host, port = steady.address.split(":")
    with (
        socket.create_connection((host, port), PATIENCE_SECONDS) as connection,
        connection.makefile("rb") as incoming,
    ):
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings))
        # Its own settings, a window update, and the acknowledgement of ours.
        for _ in range(3):
            incoming.read(int.from_bytes(incoming.read(9)[:3]))
        # Twice what nginx allows an idle connection by default.
        for number in range(20_000):
            connection.sendall(frame(ping, payload=number.to_bytes(8)))
            assert incoming.read(17) == frame(ping, ack, number.to_bytes(8)), number


def test_a_call_goes_on_to_a_replica_that_it_can_reach(cluster):
    with Stock(cluster.address) as client:
        cluster.stop("127.0.0.2")
        cluster.stop("127.0.0.4")
        data = np.random.default_rng(3).bytes(MIB)
        for _ in range(10):
            assert client.run(echo(data)).outputs[0].data == data


def test_with_no_replica_the_proxy_is_not_ready_and_calls_are_unavailable(cluster):
    with Stock(cluster.address) as client:
        for host in list(cluster.replicas):
            assert cluster.is_ready()
            cluster.stop(host)
        assert not cluster.is_ready()
        for size in (1, 8 * MIB):
            error = failure(client.run, echo(bytes(size)))
            assert (error.code(), error.details()) == (grpc.StatusCode.UNAVAILABLE, PROXY_MESSAGE)


def test_the_proxy_follows_the_name_even_through_having_no_address(cluster):
    cluster.announce([])
    until("the name to be empty", lambda: not cluster.is_ready())
    newcomer = cluster.start("127.0.1.1")
    cluster.announce(["127.0.1.1"])
    with connect(cluster) as client:
        for _ in range(30):
            client.concat(pieces(1), axis=1)
    assert sum(cluster.requests()) == newcomer.requests() == 30


def test_a_proxy_that_is_told_to_quit_lets_its_calls_finish(cluster):
    with Stock(cluster.address) as client:
        stream = OpenStream(client)
        cluster.proxy.send_signal(signal.SIGQUIT)
        until("the ports to close", lambda: not cluster.is_ready())
        stream.exchange()
        stream.finish()
        assert cluster.proxy.wait(PATIENCE_SECONDS) == 0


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


@contextmanager
def load(cluster, **options):
    """Keeps calls going, none of which may fail. Gives a wait for a replica to serve 100 more."""
    # Small calls, calls larger than the proxy's buffers, chunked ones and pipelines.
    kinds = [(1, 0), (1, 0), (1, 0), (2048, 0), (16384, 0), (1, 100)]
    done = threading.Event()
    with connect(cluster, **options) as client, ThreadPoolExecutor(len(kinds)) as threads:
        callers = [threads.submit(keep_calling, client, *kind, done) for kind in kinds]

        def await_calls(replica):
            goal = replica.requests() + 100

            def has_served():
                # A caller ends early only by failing, and this raises its error.
                assert [caller.result() for caller in callers if caller.done()] == []
                return replica.requests() >= goal

            until(f"calls to {replica.address}", has_served)

        try:
            yield await_calls
        finally:
            done.set()
        for caller in callers:
            caller.result()


@pytest.mark.parametrize("subnet", ["127.0.0.", "127.0.1."], ids=["in place", "at a new address"])
def test_restarting_each_replica_under_load_fails_no_call(cluster, subnet):
    with load(cluster) as await_calls:
        for host, replica in list(cluster.replicas.items()):
            await_calls(replica)
            cluster.stop(host)
            successor = cluster.start(host.replace("127.0.0.", subnet))
            cluster.announce(cluster.replicas)
            await_calls(successor)


def test_replicas_that_leave_the_name_before_they_stop_need_no_retries(cluster):
    with load(cluster, retry_for=0) as await_calls:
        for host, replica in list(cluster.replicas.items()):
            await_calls(replica)
            successor = cluster.start(host.replace("127.0.0.", "127.0.1."))
            cluster.announce(cluster.replicas.keys() - {host})
            # The answer that brought the successor also removed this replica.
            await_calls(successor)
            # In a pod, the sleep before stopping gives its calls this time.
            until("its calls to end", lambda replica=replica: is_quiet(replica))
            cluster.stop(host)


def is_quiet(replica):
    before = replica.requests()
    time.sleep(0.5)
    page = replica.page()
    return replica.requests() == before and not total(page, "tensorsplice_memory_reserved_bytes")


def make_certificates(folder):
    need("openssl")
    request = ["openssl", "req", "-x509", "-nodes", "-days", 2, "-newkey", "rsa:2048"]
    signed = ["-CA", folder / "ca.pem", "-CAkey", folder / "ca.key"]
    signed += ["-addext", "basicConstraints=CA:FALSE", "-addext"]
    hosts = {"ca": None, "proxy": "proxy.test", "caller": "caller.test", "replica": NAME}
    for name, host in hosts.items():
        files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem"]
        extra = [*signed, f"subjectAltName=DNS:{host}"] if host else []
        run(*request, "-subj", f"/CN={name}", *files, *extra)


def test_the_documented_tls_settings_work(processes, tmp_path):
    make_certificates(tmp_path)
    (added,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.S)
    text = SCRIPT.with_name("nginx.conf").read_text().replace("grpc://", "grpcs://")
    text = re.sub(r"listen @GRPC_BIND@.*", added.replace("/etc/tls", str(tmp_path)), text)
    (tmp_path / "nginx.conf").write_text(text)
    (tmp_path / "tokens").write_text("sesame\n")
    flags = ["--tls-cert", tmp_path / "replica.pem", "--tls-key", tmp_path / "replica.key"]
    flags += ["--tls-client-ca", tmp_path / "ca.pem", "--token-file", tmp_path / "tokens"]
    cluster = Cluster(processes, tmp_path, *flags, replicas=1, script=shutil.copy(SCRIPT, tmp_path))

    def call(token, **identity):
        tls = tensorsplice.Tls(ca=tmp_path / "ca.pem", server_name="proxy.test", **identity)
        with connect(cluster, tls=tls, token=token, retry_for=0) as client:
            for inputs in (pieces(1), pieces(16384)):
                assert np.array_equal(client.concat(inputs, axis=1), np.concatenate(inputs, 1))

    identity = {"cert": tmp_path / "caller.pem", "key": tmp_path / "caller.key"}
    call("sesame", **identity)
    with pytest.raises(tensorsplice.Unauthenticated):
        call("wrong", **identity)
    with pytest.raises(tensorsplice.Error, match="400"):
        call("sesame")


def test_calls_outlast_a_long_silence_in_which_the_client_pings(silent_calls):
    stream, watch, since = silent_calls
    time.sleep(max(0, since + SILENT_SECONDS - time.monotonic()))
    assert watch.is_active()
    stream.exchange()
    stream.finish()
