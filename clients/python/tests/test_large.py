"""Requests and results that need chunks."""

import tracemalloc

import numpy as np
import pytest

import tensorsplice as ts
from harness import noise, same, until


def test_inputs_and_results_past_the_default_message_size(client):
    a, b = noise((33 << 10, 1024)), noise((33 << 10, 1025), seed=1)
    same(client.concat([a, b[:, :3], b], axis=1), np.concatenate([a, b[:, :3], b], axis=1))


def test_a_small_request_whose_result_is_too_large_for_a_unary_reply(connect, serve):
    row = noise((1, 1000))
    result = connect(serve("--max-message-size=1MiB")).repeat_rows(row, [5000])
    same(result.values, np.repeat(row, 5000, axis=0))


@pytest.mark.parametrize("size", [1, 4000, 4096, 100_000, 3 << 20])
def test_a_server_with_small_messages(connect, serve, size):
    client, x = connect(serve("--max-message-size=4KiB"), retry_for=0), noise((2, size))
    # The client knows the limit only the second time.
    for _ in range(2):
        same(np.concatenate(client.split(x, 2)), x)


def test_a_limit_that_has_shrunk_is_learnt_again(connect, serve):
    server, x = serve(), noise(5 << 20)
    client = connect(server)
    client.describe()
    server.drain()
    server.start("--max-message-size=64KiB")
    until(client.healthy)
    same(client.concat([x]), x)


def test_a_lod_past_grpcs_default_limit_comes_back(client):
    counts = np.full(1_500_000, 3)
    same(client.repeat_rows(noise(len(counts)), counts).lengths, counts)


def test_what_can_never_fit_names_the_flag(connect, serve):
    client = connect(serve("--max-message-size=4KiB", "--memory-budget=4MiB"))
    with pytest.raises(ts.TooLarge, match="--memory-budget"):
        client.concat([noise(8 << 20)])
    with pytest.raises(ts.TooLarge, match="--memory-budget"):
        client.repeat_rows([1], [1 << 30])
    with pytest.raises(ts.TooLarge, match="--max-message-size"):
        client.concat([ts.Ragged(noise(5000), lengths=[1] * 5000)])


def test_a_large_call_holds_no_whole_copy_beside_its_result(client):
    x = noise(48 << 20)
    tracemalloc.start()
    try:
        client.concat([x])
        assert x.nbytes <= tracemalloc.get_traced_memory()[1] < 1.25 * x.nbytes
    finally:
        tracemalloc.stop()
