"""Draws from an async iterable in a task of its own, so that its reader need not wait on it."""

import asyncio
from collections.abc import AsyncIterable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Feed(Generic[T]):
    """Draws one item at a time, and only when asked for it.

    One task makes every draw, since a generator may hold a timeout, a task group or a context
    variable across its yields.
    """

    def __init__(self, items: AsyncIterable[T]) -> None:
        self._wanted = asyncio.Event()
        # Set while an item is held, and for good once the task has ended.
        self._arrived = asyncio.Event()
        self._held: list[T] = []
        self._wake: Callable[[], None] = lambda: None
        self._closed = False
        self._task = asyncio.create_task(self._draw_all(items))
        self._task.add_done_callback(self._ended)

    async def _draw_all(self, items: AsyncIterable[T]) -> None:
        await self._wanted.wait()
        async for item in items:
            if self._closed:
                return  # The iterable has swallowed its cancellation.
            self._held.append(item)
            self._announce()
            await self._wanted.wait()

    def _announce(self) -> None:
        self._wanted.clear()
        self._arrived.set()
        self._wake()

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # A reader that leaves before a failure's turn has no use for it.
        self._announce()

    def ready(self, wake: Callable[[], None]) -> bool:
        """Whether `take` would not wait. If it would, a draw starts, and calls `wake` when done."""
        self._wake = wake
        if not self._arrived.is_set():
            self._wanted.set()
        return self._arrived.is_set()

    async def take(self) -> T:
        """The next item. After the last it raises the iterable's failure, or StopAsyncIteration."""
        if not self.ready(lambda: None):
            await self._arrived.wait()
        if self._task.done():
            self._task.result()
            raise StopAsyncIteration
        self._arrived.clear()
        return self._held.pop()

    async def aclose(self) -> None:
        """Cancels a draw that is under way, and waits for the iterable to unwind."""
        self._closed = True
        self._task.cancel()
        await asyncio.wait([self._task])
