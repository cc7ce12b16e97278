"""Encodes a call as one message for Run, or as a message and chunks for Stream."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import grpc

from . import _schema, _wire
from ._arrays import Array, as_array, as_dtype, bytes_of, dtype_number, is_wire_ready
from ._call import Call, Device, Input, is_untyped
from ._errors import TooLarge
from ._region import Region
from ._reports import Limits
from ._tensors import InLayout, Table, unwrap

_CHUNK_BYTES = 1 << 20
# More than the tags, lengths and ids that go around one tensor or one chunk.
_FRAMING_BYTES = 32
_NO_DATA = memoryview(b"")


class Request:
    """A call, encoded but for its tensors' bytes, which stay where they are until they are sent."""

    def __init__(self, call: Call[Any], device: Device, regions: Sequence[Region]) -> None:
        self._known_regions = regions
        self.regions: set[Region] = set()
        out = call._options.get("out")
        self.places = [
            None if place is None else as_array(place)
            for place in (out if isinstance(out, list | tuple) else [] if out is None else [out])
        ]
        work = call._work()
        self._is_recipe = "recipe" in work.field
        self._inputs = [self._encode_input(name, tensor) for name, tensor in work.inputs]
        self._rest: bytes = _schema.RunRequest(
            device=_schema.DEVICE.number(call._options.get("device") or device),
            output_regions=[self._encode_place(place) for place in self.places],
            **work.field,
        ).SerializeToString()
        self._head_bytes = len(self._rest) + _FRAMING_BYTES
        self._head_bytes += sum(len(head) + _FRAMING_BYTES for head, _ in self._inputs)
        self.size = self._head_bytes + sum(len(data) for _, data in self._inputs)

    def _shared(self, array: Array) -> dict[str, Any] | None:
        for region in self._known_regions:
            if (offset := region._offset_of(array)) is not None and is_wire_ready(array):
                self.regions.add(region)
                return {"region": region.name, "offset": offset, "size": array.nbytes}
        return None

    def _encode_input(self, name: str, tensor: Input) -> tuple[bytes, memoryview]:
        if isinstance(tensor, Table):
            dtype = 0 if tensor.dtype is None else dtype_number(as_dtype(tensor.dtype))
            head = _schema.Tensor(name=name, dtype=dtype, table=tensor.name)
            return head.SerializeToString(), _NO_DATA
        array, fields = unwrap(tensor)
        if isinstance(tensor, InLayout):
            fields["layout"] = _schema.LAYOUT.number(tensor.layout)
        shared = self._shared(array)
        # An input that states no dtype takes the one that its recipe declares.
        dtype = 0 if self._is_recipe and is_untyped(tensor) else dtype_number(array.dtype)
        head = _schema.Tensor(name=name, dtype=dtype, shared=shared, **fields)
        return head.SerializeToString(), _NO_DATA if shared else bytes_of(array)

    def _encode_place(self, place: Array | None) -> dict[str, Any]:
        if place is None:
            return {}
        shared = self._shared(place)
        if shared is None or not place.flags.writeable:
            raise ValueError(
                "out must be a writable, C-contiguous array in an open region of this client"
            )
        return shared

    def _parts(self, room: int) -> tuple[list[_wire.Bytes], list[int]]:
        """A RunRequest with at most `room` bytes of data, and the inputs that are left out."""
        parts: list[_wire.Bytes] = []
        chunked = []
        for position, (head, data) in enumerate(self._inputs):
            payload: list[_wire.Bytes] = []
            if len(data) > room:
                chunked.append(position)
                payload = [_wire.integer(_wire.TENSOR_CHUNKED, 1)]
            elif data:
                room -= len(data)
                payload = _wire.nested(_wire.TENSOR_DATA, [data])
            parts += _wire.nested(_wire.RUN_TENSORS, [head, *payload])
        return [*parts, self._rest], chunked

    def whole(self) -> bytes:
        return b"".join(self._parts(self.size)[0])

    def in_pieces(self, number: int, limits: Limits) -> Iterator[bytes]:
        """The StreamRequests under the id `number`. Each chunk is copied only when it is drawn."""
        # A message is charged about twice its length, and must leave room for its result.
        most = min(_CHUNK_BYTES, limits.max_message_bytes, limits.memory_budget_bytes // 8)
        parts, chunked = self._parts(max(most - self._head_bytes, 0))
        label = _wire.integer(_wire.STREAM_ID, number)
        first = b"".join([label, *_wire.nested(_wire.STREAM_RUN, parts)])
        if len(first) > limits.max_message_bytes:
            # Sent, it would end the stream for the other calls too.
            raise TooLarge(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                "TOO_LARGE",
                f"the request's shapes, LoDs and parameters take {len(first)} bytes and cannot be "
                f"sent in chunks, but --max-message-size is {limits.max_message_bytes}",
            )
        return chain([first], self._chunks(label, chunked, max(most - _FRAMING_BYTES, 1)))

    def _chunks(self, label: bytes, chunked: list[int], chunk_bytes: int) -> Iterator[bytes]:
        for position in chunked:
            data = self._inputs[position][1]
            tensor = _wire.integer(_wire.CHUNK_TENSOR, position)
            for start in range(0, len(data), chunk_bytes):
                piece = _wire.nested(_wire.CHUNK_DATA, [data[start : start + chunk_bytes]])
                yield b"".join([label, *_wire.nested(_wire.STREAM_CHUNK, [tensor, *piece])])
