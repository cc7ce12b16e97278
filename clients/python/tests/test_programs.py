"""Programs, recipes and tables."""

import numpy as np
import pytest

import tensorsplice as ts
from harness import noise, same
from tensorsplice import ops

IDS = ts.Ragged(np.array([5, 7, 9]), lengths=[1, 2])


def test_nested_ops_run_as_one_request(client, server, item):
    before = server.requests()
    rows = ops.gather_rows(ts.Table("item", "float16"), IDS)
    padded, lengths = client.sequence_pad(rows, pad_value=-1)
    same(padded, np.stack([[item[5], np.full(128, -1, "f2")], item[[7, 9]]]))
    same(lengths, [1, 2])
    assert server.requests() == before + 1


def test_a_program_returns_its_outputs_by_name(client):
    x = noise((4, 6), "i4")
    left, _, right = ops.split(x, sections=[1, -1, 2, 1], axis=1, skip=[3, 3])
    swapped = ops.concat([right, left], axis=1)
    result = client.program({"twice": ops.stack([swapped, swapped]), "left": left, "again": left})
    assert list(result) == ["twice", "left", "again"]
    same(result["twice"], np.stack([x[:, [3, 4, 0]]] * 2))
    same(result["left"], x[:, :1])
    same(result["again"], x[:, :1])


def test_an_input_that_two_steps_use_is_sent_once(connect, server, proxy_to):
    proxy, x = proxy_to(server), noise(100_000)
    same(connect(proxy).concat([ops.gather_rows(x, [0]), ops.gather_rows(x, [1])]), x[:2])
    assert x.nbytes < proxy.bytes["up"] < 2 * x.nbytes


def test_a_refusal_names_the_step(client):
    with pytest.raises(ts.InvalidArgument, match=r"step 1 .*sequence_pad"):
        client.sequence_pad(ops.concat([[1]]))


def test_a_chain_past_the_limit_is_the_servers_to_refuse(client):
    value = [1]
    for _ in range(2000):
        value = ops.concat([value])
    with pytest.raises(ts.InvalidArgument, match="256"):
        client.run(value)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.concat([ops.sequence_pad(IDS)]), "index or unpack"),
        (lambda: ops.concat([[1]])[0], "one output"),
        (lambda: ops.concat([ops.concat([[1]], timeout=1)]), "not on a step"),
        (lambda: ops.concat([ops.recipe("ranking")]), "cannot be a step"),
        (lambda: ops.recipe("ranking", user=ops.concat([[1]])), "takes a tensor"),
        (lambda: ops.program({"x": [1]}), "must come from an op"),
        (lambda: ops.sequence_pad(ops.gather_rows(ts.Table("t"), IDS), pad_value=1), "dtype"),
    ],
)
def test_a_program_that_cannot_be_written_says_why(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()


def test_a_recipe_takes_keywords_or_a_mapping(client, item):
    for result in (
        client.recipe("histories", item_ids=IDS),
        client.recipe("histories", {"item_ids": IDS}, device="cpu"),
    ):
        assert list(result) == ["histories", "lengths"]
        same(result["histories"][1, :2], item[[7, 9]])
        same(result["lengths"], [1, 2])


def test_a_tables_dtype_is_checked(client):
    with pytest.raises(ts.InvalidArgument, match="item"):
        client.gather_rows(ts.Table("item", "int16"), [0])
