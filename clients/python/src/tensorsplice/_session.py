"""A client's state and its unary calls, with their retries."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import _schema, _wire
from ._call import Call, Device
from ._errors import DeadlineExceeded, Error, is_transient
from ._region import Region
from ._reports import Description, Limits, read_description
from ._request import Request
from ._retry import Attempts
from ._transport import SERVICE, Transport

_SERVING = 1
_UNREGISTER_SECONDS = 5.0


@dataclass
class Job:
    """A call from the moment that its clock starts."""

    call: Call[Any]
    request: Request
    attempts: Attempts


class Session:
    def __init__(
        self, transport: Transport, device: Device, timeout: float | None, retry_for: float
    ) -> None:
        _schema.DEVICE.number(device)
        self.transport = transport
        # As the server last described them.
        self.limits: Limits | None = None
        self._device = device
        self._timeout = math.inf if timeout is None else timeout
        self._retry_for = retry_for
        self._regions: dict[str, Region] = {}

    def _attempts(self, timeout: float | None, *regions: Region) -> Attempts:
        return Attempts(self._timeout if timeout is None else timeout, self._retry_for, regions)

    def start(self, call: Call[Any]) -> Job:
        if not isinstance(call, Call):
            raise TypeError(f"expected a call from tensorsplice.ops, but got {type(call).__name__}")
        request = Request(call, self._device, list(self._regions.values()))
        return Job(call, request, self._attempts(call._options.get("timeout"), *request.regions))

    async def _once(self, method: str, request: bytes, attempts: Attempts) -> bytes:
        return await self.transport.unary(SERVICE + method, request, attempts.seconds_left())

    async def unary(self, method: str, request: bytes, attempts: Attempts) -> bytes:
        while True:
            try:
                await self.restore_regions(attempts)
                return await self._once(method, request, attempts)
            except Error as error:
                pause = attempts.pause_after(error)
            await self.transport.sleep(pause)

    async def restore_regions(self, attempts: Attempts) -> None:
        while attempts.forgotten:
            await self._once("RegisterRegion", attempts.forgotten[-1]._registration(), attempts)
            attempts.forgotten.pop()

    async def learn_limits(self, attempts: Attempts) -> Limits:
        """Makes one attempt at most, which counts as the caller's own."""
        return self.limits or self._learn(await self._once("Describe", b"", attempts)).limits

    async def describe(self, timeout: float | None) -> Description:
        return self._learn(await self.unary("Describe", b"", self._attempts(timeout)))

    def _learn(self, reply: bytes) -> Description:
        description = read_description(_schema.DescribeResponse.FromString(reply))
        self.limits = description.limits
        return description

    async def healthy(self, timeout: float) -> bool:
        try:
            reply = await self.transport.unary("/grpc.health.v1.Health/Check", b"", timeout)
        except Error as error:
            if is_transient(error) or isinstance(error, DeadlineExceeded):
                return False
            raise
        return _wire.flat(reply)[0].get(1) == _SERVING

    async def open_region(self, size: int, mode: int) -> Region:
        region = Region(size, mode)
        try:
            await self.unary("RegisterRegion", region._registration(), self._attempts(None))
        except BaseException:
            region._unlink()
            raise
        self._regions[region.name] = region
        return region

    async def close_region(self, region: Region) -> None:
        region._unlink()
        if self._regions.pop(region.name, None):
            request = _schema.UnregisterRegionRequest(name=region.name).SerializeToString()
            # A server that has gone or restarted has forgotten it already.
            with suppress(Error):
                await self.unary("UnregisterRegion", request, Attempts(_UNREGISTER_SECONDS, 0.5))

    async def close(self) -> None:
        try:
            for region in list(self._regions.values()):
                await self.close_region(region)
        finally:
            await self.transport.close()
