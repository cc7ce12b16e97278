"""`tensorsplice quantize` writes PyTorch's bytes, and the server reads what PyTorch packs."""

import os
import pty
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import tensorsplice as ts
import torch
from oracle import (
    EVEN_WIDTHS,
    PACK,
    TABLES,
    WIDTHS,
    Table,
    assert_same_bits,
    connected,
    spread,
)
from servers import BINARY, PATIENCE_SECONDS, clean_env

OUT = "out.safetensors"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tool(*arguments, succeeds=True):
    done = subprocess.run(
        [BINARY, *arguments],
        capture_output=True,
        text=True,
        env=clean_env(),
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == (0 if succeeds else 1), done.stderr
    return done.stdout if succeeds else done.stdout + done.stderr


def read(path):
    with safetensors.safe_open(path, "pt") as file:
        return safetensors.torch.load_file(path), file.metadata()


def signed_zeros(rng, width):
    return torch.from_numpy(rng.choice(np.float32([0.0, -0.0]), (200, width)))


def half_of(rng, values):
    return torch.from_numpy(rng.random(values.shape) < 0.5)


def zeros_beside(sign):
    def make(rng, width):
        zeros = signed_zeros(rng, width)
        return zeros.where(half_of(rng, zeros), sign * spread(rng, *zeros.shape).abs())

    return make


def column(values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


ROWS_OF = {
    "ordinary": lambda rng, width: spread(rng, 500, width),
    "constant": lambda rng, width: spread(rng, 200, 1).repeat(1, width),
    "zero": lambda _, width: column([0.0, -0.0]).repeat(1, width),
    # The sign of a bias of zero shows the order in which PyTorch, on x86, looks for the least.
    "signed zeros": signed_zeros,
    "signed zeros are least": zeros_beside(1),
    "signed zeros are most": zeros_beside(-1),
    "tiny values": lambda rng, width: (
        spread(rng, 270, width) * column(2.0 ** -rng.integers(8, 140, 270))
    ),
    "tiny ranges": lambda rng, width: (
        spread(rng, 200, 1)
        * (1 + spread(rng, 200, width) * column(2.0 ** -rng.integers(8, 26, 200)))
    ),
    "far from zero": lambda rng, width: spread(rng, 200, 1) * 500 + spread(rng, 200, width),
    "large": lambda rng, width: torch.from_numpy(rng.uniform(-65504, 65504, (200, width))).float(),
    # Codes land halfway between two integers, in either encoding.
    "ties": lambda rng, width: torch.cat(
        [
            torch.from_numpy(
                np.c_[[0] * 50, [top] * 50, rng.integers(2 * top, size=(50, width)) / 2]
            )
            for top in (15, 255)
        ]
    )[:, :width].float(),
}


@pytest.mark.parametrize("rows", ROWS_OF)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("encoding", PACK)
def test_the_bytes_are_those_of_pytorchs_prepack(rng, encoding, dtype, rows):
    widths = EVEN_WIDTHS if encoding == "int4_rowwise" else WIDTHS
    tables = {f"width_{width}": ROWS_OF[rows](rng, width).to(dtype) for width in widths}
    if dtype == torch.bfloat16:
        # The next bfloat16 is beyond the float16 that int4 keeps its bias in.
        tables = {name: table.clamp(-65280, 65280) for name, table in tables.items()}
    safetensors.torch.save_file(
        {name: each.contiguous() for name, each in tables.items()}, "in.safetensors"
    )
    tool("quantize", "in.safetensors", "--encoding", encoding, "-o", OUT)
    found, metadata = read(OUT)
    assert metadata == {f"{name}.encoding": encoding for name in tables}
    for name, table in tables.items():
        # PyTorch packs no bfloat16.
        expected = PACK[encoding](table.float() if dtype == torch.bfloat16 else table.contiguous())
        np.testing.assert_array_equal(found[name].numpy(), expected.numpy(), name, strict=True)


@pytest.mark.parametrize(
    ("encoding", "sizes"),
    [
        ("int8_rowwise", "from 256.0 KiB to 72.0 KiB (184.0 KiB saved)"),
        ("int4_rowwise", "from 256.0 KiB to 36.0 KiB (220.0 KiB saved)"),
    ],
)
def test_it_prints_the_size_saved_and_the_largest_error(rng, encoding, sizes):
    values = spread(rng, 1024, 64)
    np.save("item.npy", values.numpy())
    said = tool("quantize", "item.npy", "--encoding", encoding, "-o", OUT)
    start, error = said.split("; largest error ")
    assert start == f"item: float32 [1024, 64] as {encoding}, {sizes}"
    largest = (Table("", encoding, PACK[encoding](values)).decoded() - values).abs().max()
    assert float(error) == float(f"{largest:.3e}")


def test_it_says_when_narrow_rows_grow():
    np.save("narrow.npy", np.ones((10, 2), np.float16))
    assert "from 40 B to 100 B (60 B more" in tool("quantize", "narrow.npy", "-o", OUT)


def test_a_large_table_shows_progress_on_a_terminal():
    np.save("large.npy", np.ones((1 << 15, 128), np.float32))
    terminal, attached = pty.openpty()
    with os.fdopen(terminal, "rb", 0) as screen, os.fdopen(attached, "wb") as stderr:
        command, env = [BINARY, "quantize", "large.npy", "-o", OUT], clean_env() | {"TERM": "xterm"}
        subprocess.run(command, stderr=stderr, env=env, check=True, timeout=PATIENCE_SECONDS)
        os.set_blocking(terminal, False)
        assert b"working" in screen.read(1 << 16)


@pytest.fixture
def model(rng):
    tensors = {
        "item": spread(rng, 5, 6),
        "item.keys": torch.tensor([50, -4, 2**62, 7, 0]),
        "user": spread(rng, 3, 4).half(),
        "user.keys": torch.tensor([3, 2, 1], dtype=torch.int32),
        "bias": spread(rng, 6),
        "counts": torch.arange(6).reshape(2, 3),
    }
    safetensors.torch.save_file(tensors, "model.safetensors")
    return tensors


def test_float_matrices_become_int8_and_other_tensors_are_copied(model):
    said = tool("quantize", "model.safetensors", "-o", OUT)
    found, metadata = read(OUT)
    assert metadata == {"item.encoding": "int8_rowwise", "user.encoding": "int8_rowwise"}
    assert found.keys() == model.keys()
    for name, tensor in model.items():
        is_table = name in ("item", "user")
        assert_same_bits(found[name].numpy(), PACK["int8_rowwise"](tensor) if is_table else tensor)
        assert (f"{name}: copied as it is" in said.splitlines()) != is_table


def test_one_table_may_be_picked_and_brings_its_keys(model):
    tool("quantize", "model.safetensors:item", "--encoding", "int4", "-o", OUT)
    found, metadata = read(OUT)
    assert (found.keys(), metadata) == ({"item", "item.keys"}, {"item.encoding": "int4_rowwise"})
    assert_same_bits(found["item.keys"].numpy(), model["item.keys"])


@pytest.mark.parametrize("source", ["item.npy", "model.npz", "model.safetensors"])
@pytest.mark.parametrize("encoding", PACK)
def test_what_it_writes_is_served_under_its_keys(model, source, encoding):
    values, keys = model["item"].numpy(), model["item.keys"].numpy()
    np.save("item.npy", np.asfortranarray(values.astype(">f4")))
    np.save("item.keys.npy", keys)
    np.savez_compressed("model.npz", **{"item": values, "item.keys": keys})
    Path("tables").mkdir()
    tool("quantize", source, "--encoding", encoding, "-o", "tables/item.safetensors")
    expected = Table("", encoding, PACK[encoding](model["item"])).decoded()
    with connected("--tables", "tables") as client:
        about = client.describe().tables["item"]
        assert (about.shape, about.keyed, about.encoding) == ((5, 6), True, encoding)
        assert_same_bits(client.gather_rows(ts.Table("item"), keys), expected)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["odd.npy", "--encoding", "int4_rowwise"], '"odd": it has 3 columns, .* even number'),
        (["nan.npy"], '"nan": row 1: column 0 is NaN'),
        (["infinite.npy", "--encoding", "int4_rowwise"], "row 0: column 1 is -inf"),
        (["huge.npy", "--encoding", "int4_rowwise"], "row 0: .* too large for int4_rowwise"),
        (["vast.npy"], "row 0: .* too large for int8_rowwise"),
        (["model.safetensors:bias"], 'no float matrix "bias"'),
        (["model.safetensors:absent"], '"absent"'),
        (["packed.safetensors"], "no float matrix that is not yet quantised"),
        (["absent.npy"], "No such file"),
    ],
)
def test_what_cannot_be_quantised_is_named_and_the_output_left_alone(model, arguments, words):
    np.save("odd.npy", np.ones((2, 3), np.float32))
    np.save("nan.npy", np.float16([[1, 2], [np.nan, 3]]))
    np.save("infinite.npy", np.float32([[1, -np.inf]]))
    np.save("huge.npy", np.float32([[-1e6, 0]]))
    np.save("vast.npy", np.float32([[-3e38, 3e38]]))
    tool("quantize", "odd.npy", "-o", "packed.safetensors")
    Path(OUT).write_text("earlier")
    before = sorted(Path().iterdir())
    said = tool("quantize", *arguments, "-o", OUT, succeeds=False)
    assert re.fullmatch(f"error: {arguments[0].partition(':')[0]}: .*{words}.*\n", said)
    assert (Path(OUT).read_text(), sorted(Path().iterdir())) == ("earlier", before)


def test_the_output_is_a_safetensors_file_other_than_the_input(model):
    before = Path("model.safetensors").read_bytes()
    Path("link.safetensors").symlink_to("model.safetensors")
    for source in ("model.safetensors", "model.safetensors:item", "link.safetensors"):
        for output in ("model.safetensors", "./model.safetensors", "link.safetensors"):
            assert "is the input" in tool("quantize", source, "-o", output, succeeds=False)
    assert Path("model.safetensors").read_bytes() == before
    said = tool("quantize", "model.safetensors", "-o", "out.npy", succeeds=False)
    assert "must end in .safetensors" in said


def test_a_table_that_pytorch_packed_is_described_as_float32(client):
    described = client.describe().tables
    for name, table in TABLES.items():
        about, encoding = described[name], table.kind if table.kind in PACK else None
        assert (f"torch.{about.dtype}", about.encoding) == (str(table.dtype), encoding)
        assert about.shape == table.decoded().shape


def test_only_lookups_read_a_quantised_table(client):
    table = ts.Table("int8_rowwise_8")
    for call in (ts.ops.concat([table]), ts.ops.cast(table, "float16"), ts.ops.reshape(table, -1)):
        with pytest.raises(ts.InvalidArgument, match=r"quantised.*DTYPE_MISMATCH"):
            client.run(call)


@pytest.mark.parametrize(
    ("encoding", "tensor", "words"),
    [
        ("int8_rowwise", torch.zeros((3, 7), dtype=torch.uint8), "rows have 7 bytes"),
        ("int8_rowwise", torch.zeros((3, 8), dtype=torch.uint8), "rows have 8 bytes"),
        ("int4_rowwise", torch.zeros((3, 3), dtype=torch.uint8), "rows have 3 bytes"),
        ("int8_rowwise", torch.zeros(30, dtype=torch.uint8), "matrix, but it is uint8 [30]"),
        ("int8_rowwise", torch.zeros((3, 12)), "matrix, but it is float32 [3, 12]"),
    ],
)
def test_a_tensor_that_cannot_be_its_encoding_is_reported(encoding, tensor, words):
    Path("tables").mkdir()
    safetensors.torch.save_file(
        {"item": tensor}, "tables/t.safetensors", {"item.encoding": encoding}
    )
    said = tool("check", "--tables", "tables", succeeds=False)
    assert re.search(f't.safetensors.*"item".*{encoding}', said)
    assert words in said


def test_a_packed_table_without_its_encoding_is_not_pooled_as_bytes(rng):
    safetensors.torch.save_file({"item": PACK["int8_rowwise"](spread(rng, 3, 4))}, OUT)
    with connected("--tables", ".") as client, pytest.raises(ts.InvalidArgument, match="metadata"):
        client.embedding_bag(ts.Table("item"), [[0]], pool="sum")
