"""The ranking job in NumPy, as examples/recipes/ranking.toml defines it."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

CANDIDATES = 500
USER_WIDTH, CROSS_WIDTH = 200, 13
# Checking a result empties the caches, which would slow the call after it.
CALLS_PER_CHECK = 32


class Ranking:
    """Holds the tables, and every buffer that a call needs."""

    def __init__(self, folder: Path) -> None:
        # NumPy reads them into its own memory and asks for huge pages, as the product does.
        self.item: Array = np.load(folder / "item.npy")
        self.author: Array = np.load(folder / "author.npy")
        self.items = np.empty((CANDIDATES, self.item.shape[1]), np.float16)
        self.authors = np.empty((CANDIDATES, self.author.shape[1]), np.float16)
        width = USER_WIDTH + self.item.shape[1] + self.author.shape[1] + CROSS_WIDTH
        self.features = np.empty((CANDIDATES, width), np.float16)
        self.rng = np.random.default_rng()

    def draw(self) -> list[Array]:
        """The inputs of one call, with fresh random ids."""
        return [
            self.rng.random((1, USER_WIDTH), np.float32).astype(np.float16),
            self.rng.integers(len(self.item), size=CANDIDATES),
            self.rng.integers(len(self.author), size=CANDIDATES),
            self.rng.random((CANDIDATES, CROSS_WIDTH), np.float32).astype(np.float16),
        ]

    def assemble(self, user: Array, item_ids: Array, author_ids: Array, cross: Array) -> Array:
        # "clip" is the mode in which take writes straight to its output.
        self.item.take(item_ids, axis=0, out=self.items, mode="clip")
        self.author.take(author_ids, axis=0, out=self.authors, mode="clip")
        users = np.broadcast_to(user, (CANDIDATES, USER_WIDTH))
        np.concatenate([users, self.items, self.authors, cross], axis=1, out=self.features)
        return self.features

    def expected(self, user: Array, item_ids: Array, author_ids: Array, cross: Array) -> bytes:
        users = np.tile(user, (CANDIDATES, 1))
        return np.hstack([users, self.item[item_ids], self.author[author_ids], cross]).tobytes()
