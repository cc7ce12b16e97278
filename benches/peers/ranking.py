"""The ranking job in NumPy, as examples/recipes/ranking.toml defines it."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_CANDIDATES = 7500
USER_WIDTH, CROSS_WIDTH = 200, 13


class Ranking:
    """Holds the tables, and every buffer that a call needs."""

    def __init__(self, folder: Path, only_checks: bool = False) -> None:
        # NumPy reads them into its own memory and asks for huge pages, as the product does.
        # A client that only checks results maps them instead.
        self.item: Array = np.load(folder / "item.npy", "r" if only_checks else None)
        self.author: Array = np.load(folder / "author.npy", "r" if only_checks else None)
        self.items = np.empty((MAX_CANDIDATES, self.item.shape[1]), np.float16)
        self.authors = np.empty((MAX_CANDIDATES, self.author.shape[1]), np.float16)
        width = USER_WIDTH + self.item.shape[1] + self.author.shape[1] + CROSS_WIDTH
        self.features = np.empty((MAX_CANDIDATES, width), np.float16)
        self.rng = np.random.default_rng()

    def draw(self, fewest: int, most: int) -> list[Array]:
        """The inputs of one call, with a random number of candidates and fresh random ids."""
        count = int(self.rng.integers(fewest, most + 1))
        return [
            self.rng.random((1, USER_WIDTH), np.float32).astype(np.float16),
            self.rng.integers(len(self.item), size=count),
            self.rng.integers(len(self.author), size=count),
            self.rng.random((count, CROSS_WIDTH), np.float32).astype(np.float16),
        ]

    def assemble(self, user: Array, item_ids: Array, author_ids: Array, cross: Array) -> Array:
        count = len(item_ids)
        items, authors, features = self.items[:count], self.authors[:count], self.features[:count]
        # "clip" is the mode in which take writes straight to its output.
        self.item.take(item_ids, axis=0, out=items, mode="clip")
        self.author.take(author_ids, axis=0, out=authors, mode="clip")
        users = np.broadcast_to(user, (count, USER_WIDTH))
        np.concatenate([users, items, authors, cross], axis=1, out=features)
        return features

    def expected(self, user: Array, item_ids: Array, author_ids: Array, cross: Array) -> bytes:
        users = np.tile(user, (len(item_ids), 1))
        return np.hstack([users, self.item[item_ids], self.author[author_ids], cross]).tobytes()
