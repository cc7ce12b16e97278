"""Writes the random embedding tables that the example recipes read. It needs only NumPy."""

import argparse
from pathlib import Path

import numpy as np

DEFAULT_ROWS = 2_000_000
BLOCK_ROWS = 1 << 16


def write_table(path: Path, rows: int, width: int) -> None:
    """Writes a float16 table by blocks, under a name that a running server passes over."""
    rng = np.random.default_rng(width)
    draft = path.with_name(f".{path.name}")
    with draft.open("wb") as file:
        header = {"descr": "<f2", "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, rows, BLOCK_ROWS):
            shape = (min(BLOCK_ROWS, rows - start), width)
            bits = rng.integers(0, 1 << 16, shape, dtype=np.uint16)
            # With its exponent's top bit clear, a float16 is finite and lies between -2 and 2.
            file.write((bits & 0xBFFF).astype("<u2").tobytes())
    draft.replace(path)


def make_tables(folder: Path, rows: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_table(folder / "item.npy", rows, 128)
    write_table(folder / "author.npy", rows // 2, 64)


def row_count(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("must be at least 2")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Write item.npy, float16 [N, 128], and author.npy, float16 [N/2, 64]."
    )
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument(
        "--rows", type=row_count, default=DEFAULT_ROWS, metavar="N", help="default: %(default)s"
    )
    arguments = parser.parse_args()
    make_tables(arguments.folder, arguments.rows)


if __name__ == "__main__":
    main()
