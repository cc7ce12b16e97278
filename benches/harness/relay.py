"""A TCP relay on loopback that stands for a long or a slow link."""

import asyncio
import multiprocessing
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Bytes on their way in one direction, in pieces of up to 256 KiB.
MAX_PIECES = 256


async def carry(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float, rate: float | None
) -> None:
    line: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(MAX_PIECES)

    async def deliver() -> None:
        while (item := await line.get())[1]:
            await asyncio.sleep(item[0] - time.monotonic())
            sink.write(item[1])
            await sink.drain()

    delivery = asyncio.create_task(deliver())
    with suppress(OSError):
        while piece := await source.read(int(rate / 20) if rate else 256 << 10):
            await line.put((time.monotonic() + delay, piece))
            await asyncio.sleep(len(piece) / rate if rate else 0)
        await line.put((0, b""))
        await delivery
    sink.close()


def run(listener: socket.socket, target: str, round_trip: float, upload_rate: float | None) -> None:
    async def join(near: asyncio.StreamReader, to_near: asyncio.StreamWriter) -> None:
        far, to_far = await asyncio.open_connection(*target.rsplit(":", 1), limit=1 << 20)
        up = carry(near, to_far, round_trip / 2, upload_rate)
        await asyncio.gather(up, carry(far, to_near, round_trip / 2, None))

    async def listen() -> None:
        limit = 1 << (14 if upload_rate else 20)
        await (await asyncio.start_server(join, sock=listener, limit=limit)).serve_forever()

    asyncio.run(listen())


@contextmanager
def relay(target: str, round_trip: float = 0, upload_rate: float | None = None) -> Iterator[str]:
    """Yields its address. The rate is in bytes a second, for each connection."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        # Nagle's algorithm would add round trips of its own. Connections inherit this.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        arguments = (listener, target, round_trip, upload_rate)
        process = multiprocessing.get_context("spawn").Process(target=run, args=arguments)
        process.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()
