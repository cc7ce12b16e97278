"""Unmodified tritonclient with regions on the stand-in driver. None of this is a GPU result."""

import base64
import ctypes
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

sys.path.insert(0, str(Path(__file__).parents[1] / "interop"))
sys.path.insert(0, str(Path(__file__).parents[1] / "gpu"))
import stand_in
from servers import serve

SIZE = 4096
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_in")
    return stand_in.build(folder) | {"STAND_IN_DEVICES": "2"}, stand_in.load(folder)


@pytest.fixture(scope="module")
def server(built, tmp_path_factory):
    tables = tmp_path_factory.mktemp("tables")
    np.save(tables / "item.npy", TABLE)
    flags = ["--tables", tables, "--gpu-tables", "item", "--allow-shared-memory"]
    with serve("127.0.0.1:0", *flags, device="auto", env=built[0]) as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client
        client.unregister_cuda_shared_memory()


@pytest.fixture
def allocate(built):
    """Gives a handle as tritonclient takes it, and the bytes, which the host can read here."""
    driver = built[1]

    def on(device):
        context, address = ctypes.c_void_p(), ctypes.c_uint64()
        handle = ctypes.create_string_buffer(64)
        assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
        assert driver.cuCtxSetCurrent(context) == 0
        assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(SIZE)) == 0
        assert driver.cuIpcGetMemHandle(handle, address) == 0
        memory = np.frombuffer((ctypes.c_uint8 * SIZE).from_address(address.value), np.uint8)
        memory[:] = 0
        return base64.b64encode(handle.raw), memory

    return on


@contextmanager
def refused(code):
    with pytest.raises(InferenceServerException) as failure:
        yield
    assert failure.value.status() == f"StatusCode.{code}"


def gather(client, count, out_bytes, out_offset):
    """The ids are at the start of the region."""
    ids, rows = triton.InferInput("x1", [count], "INT64"), triton.InferRequestedOutput("y0")
    ids.set_shared_memory("both", 8 * count)
    rows.set_shared_memory("both", out_bytes, offset=out_offset)
    return client.infer("gather_rows", [ids], outputs=[rows], parameters={"x0__table": "item"})


@pytest.mark.parametrize(("device", "offset"), [(0, 64), (1, 36)])
def test_a_region_is_registered_listed_used_and_unregistered(client, allocate, device, offset):
    handle, memory = allocate(device)
    client.register_cuda_shared_memory("both", handle, device, SIZE)
    for name in ("", "both"):
        (status,) = client.get_cuda_shared_memory_status(name).regions.values()
        assert (status.name, status.device_id, status.byte_size) == ("both", device, SIZE)
    assert not client.get_system_shared_memory_status().regions

    memory[:24].view(np.int64)[:] = [7, 0, 7]
    assert gather(client, 3, 1000, offset).get_output("y0").shape == [3, 4]
    assert memory[offset : offset + 48].tobytes() == TABLE[[7, 0, 7]].tobytes()
    assert not memory[24:offset].any()
    assert not memory[offset + 48 :].any()

    client.unregister_cuda_shared_memory("both")
    assert not client.get_cuda_shared_memory_status().regions
    with refused("NOT_FOUND"):
        gather(client, 3, 1000, offset)


def test_an_output_that_is_not_placed_comes_in_the_reply(client, allocate):
    handle, memory = allocate(0)
    client.register_cuda_shared_memory("in", handle, 0, SIZE)
    memory[:160] = TABLE.reshape(-1).view(np.uint8)
    given = triton.InferInput("x0", TABLE.shape, "FP32")
    given.set_shared_memory("in", 160)
    assert np.array_equal(client.infer("concat", [given]).as_numpy("y0"), TABLE)


def in_region(memory, **arrays):
    """Each lies 256 bytes after the one before, in the region "in"."""
    given = []
    for at, (name, array) in enumerate(arrays.items()):
        memory[256 * at :][: array.nbytes] = array.reshape(-1).view(np.uint8)
        given.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        given[-1].set_shared_memory("in", array.nbytes, offset=256 * at)
    return given


ROWS = np.float32([[1], [2], [3]])


@pytest.mark.parametrize(
    ("op", "parameters", "lists", "expected"),
    [
        ("sequence_pool", {"pool": "sum"}, {"x0__offsets": np.int64([0, 1, 3])}, [[1], [5]]),
        ("sequence_pool", {"pool": "sum"}, {"x0__lengths": np.int32([2, 1])}, [[3], [3]]),
        (
            "sequence_pad",
            {"length": 2},
            {"x0__lengths": np.int32([1, 2]), "pad_value": np.float32([7])},
            [[[1], [7]], [[2], [3]]],
        ),
        ("bucketize", {}, {"boundaries": np.float32([1.5, 2.5])}, [[0], [1], [2]]),
        ("split", {}, {"sections": np.int64([2, 1])}, [[1], [2]]),
    ],
)
def test_lods_and_parameters_are_read_from_the_device(
    client, allocate, op, parameters, lists, expected
):
    handle, memory = allocate(0)
    client.register_cuda_shared_memory("in", handle, 0, SIZE)
    result = client.infer(op, in_region(memory, x0=ROWS, **lists), parameters=parameters)
    assert result.as_numpy("y0").tolist() == expected


def test_an_outputs_lod_is_written_to_the_device(client, allocate):
    handle, memory = allocate(0)
    client.register_cuda_shared_memory("in", handle, 0, SIZE)
    offsets = triton.InferRequestedOutput("y0__offsets")
    offsets.set_shared_memory("in", 24, offset=1024)
    given = in_region(memory, x0=ROWS, x0__lengths=np.int32([1, 2]))
    client.infer("concat", given, outputs=[offsets])
    assert memory[1024:1048].view(np.int64).tolist() == [0, 1, 3]


def test_unregistering_all_of_one_kind_leaves_the_other(client, allocate):
    for device in (0, 1):
        client.register_cuda_shared_memory(f"on{device}", allocate(device)[0], device, SIZE)
    client.unregister_system_shared_memory()
    assert sorted(client.get_cuda_shared_memory_status().regions) == ["on0", "on1"]
    client.unregister_cuda_shared_memory()
    assert not client.get_cuda_shared_memory_status().regions


def test_bad_handles_ranges_and_ids_are_refused_and_harm_nothing(client, allocate):
    handle, memory = allocate(0)
    short, blank = base64.b64encode(bytes(8)), base64.b64encode(bytes(64))
    for mistake in [(short, 0, SIZE), (blank, 0, SIZE), (handle, 0, SIZE + 1), (handle, 1, SIZE)]:
        with refused("INVALID_ARGUMENT"):
            client.register_cuda_shared_memory("both", *mistake)
    client.register_cuda_shared_memory("both", handle, 0, SIZE)
    for out_bytes, out_offset in [(15, 64), (16, SIZE - 15)]:
        with refused("INVALID_ARGUMENT"):
            gather(client, 1, out_bytes, out_offset)
    memory[0] = len(TABLE)
    with refused("INVALID_ARGUMENT"):
        gather(client, 1, 16, 64)
    memory[0] = 1
    gather(client, 1, 16, 64)
    assert memory[64:80].tobytes() == TABLE[1].tobytes()


@pytest.mark.parametrize(("device", "flags"), [("cpu", ["--allow-shared-memory"]), ("auto", [])])
def test_it_needs_a_gpu_and_the_flag(built, allocate, device, flags):
    with (
        serve("127.0.0.1:0", *flags, device=device, env=built[0]) as server,
        triton.InferenceServerClient(server.address) as client,
        refused("FAILED_PRECONDITION"),
    ):
        client.register_cuda_shared_memory("both", allocate(0)[0], 0, SIZE)
