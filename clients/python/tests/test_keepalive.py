"""A connection that goes silent is replaced, and one that is only slow or quiet is kept."""

import threading

import numpy as np
import pytest

import tensorsplice as ts
from harness import PATIENCE, noise, same, until
from tensorsplice import ops
from tensorsplice._channel import CAN_FIX_WINDOW, channel_options

MIB = 1 << 20
# It passes before the default keepalive or handshake timeout could, so the options must have acted.
TIMEOUT = 15


def keepalive(timeout_ms):
    return {"grpc.keepalive_time_ms": 100, "grpc.keepalive_timeout_ms": timeout_ms}


def test_the_defaults_are_the_documented_ones():
    options = channel_options("tensors.test:50051", {})
    assert options["grpc.keepalive_time_ms"] == 10_000
    assert (
        options["grpc.keepalive_timeout_ms"] == options["grpc.min_reconnect_backoff_ms"] == 20_000
    )
    assert options["grpc.http2.ping_timeout_ms"] == (20_000 if CAN_FIX_WINDOW else 60_000)


def test_a_call_with_no_timeout_moves_to_a_new_connection(connect, link):
    client, x = connect(link, channel_options=keepalive(500)), noise(100)
    client.describe()
    link.silent = 1
    same(client.concat([x]), x)
    assert link.connections > 1


@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize(("size", "count"), [(3 * MIB, 1), (10_000, 200)])
def test_silence_in_the_middle_of_a_call_or_a_pipeline(connect, link, way, size, count):
    link.silent_after[way] = size * count // 2
    client = connect(link, timeout=TIMEOUT, channel_options=keepalive(500))
    tensors = [noise(size, seed=n) for n in range(count)]
    run = client.pipeline if count > 1 else lambda calls: map(client.run, calls)
    for result, x in zip(run(ops.concat([x]) for x in tensors), tensors, strict=True):
        same(result, x)
    assert link.connections > 1


def test_without_retries_silence_ends_a_call_as_unavailable(connect, link):
    client = connect(link, timeout=TIMEOUT, retry_for=0, channel_options=keepalive(500))
    client.describe()
    link.silent = 1
    with pytest.raises(ts.Unavailable):
        client.concat([noise(5 * MIB)])


def test_calls_that_keep_timing_out_reach_a_new_connection(connect, link):
    client, x = connect(link, timeout=0.2, channel_options=keepalive(500)), noise(100)
    client.describe(timeout=PATIENCE)
    link.silent = 1
    for _ in range(TIMEOUT * 5):
        try:
            same(client.concat([x]), x)
            break
        except ts.DeadlineExceeded:
            pass
    else:
        pytest.fail("every call timed out")
    assert link.connections > 1


def test_an_idle_connection_is_pinged_without_end_and_dropped_when_silent(connect, link):
    client = connect(link, retry_for=0, channel_options=keepalive(1000))
    client.describe()
    # By default gRPC sends two pings after the last data, and then one a minute at most.
    for _ in range(3):
        link.carried["up"] = 0
        threading.Event().wait(1.2)
        until(lambda: link.carried["up"] >= 17, seconds=TIMEOUT)
    link.silent = link.connections
    until(lambda: link.abandoned >= link.silent, seconds=TIMEOUT)
    client.describe(timeout=TIMEOUT)


def test_silence_during_the_handshake(connect, link):
    link.silent = 1
    client = connect(link, channel_options={"grpc.min_reconnect_backoff_ms": 500})
    client.describe(timeout=TIMEOUT)
    assert link.connections > 1


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_transfer_on_a_slow_link_outlasts_the_keepalive_timeout(connect, link, way):
    if way == "down" and not CAN_FIX_WINDOW:
        pytest.skip("this grpcio pings during a download")
    link.bytes_per_second[way] = 3 * MIB // 2
    client = connect(link, retry_for=0, channel_options=keepalive(2000 if way == "up" else 1000))
    if way == "up":
        x = noise((4, MIB))
        same(client.gather_rows(x, [3]), x[3:])
    else:
        x = noise((1, 1024))
        same(client.repeat_rows(x, [4096]).values, np.repeat(x, 4096, axis=0))
    assert link.connections == 1


def test_a_quiet_stream_outlasts_the_keepalive_timeout(connect, link):
    def calls():
        yield ops.concat([[1]])
        threading.Event().wait(2.5)
        yield ops.concat([[2]])

    client = connect(link, retry_for=0, channel_options=keepalive(1000))
    assert [x.tolist() for x in client.pipeline(calls(), in_flight=1)] == [[1], [2]]
    assert link.connections == 1
