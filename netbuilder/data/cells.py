"""One column of a table, kept without a Python object for each cell."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from netbuilder.data.numbers import parse_column

BLOCK_ROWS = 4096
_SAMPLE_BLOCKS = 5

Item = TypeVar("Item")


def in_blocks(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Lists of `BLOCK_ROWS` items, and then the rest."""
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, BLOCK_ROWS)), [])


class Cells:
    """Text cells. Each block of rows is one string with NUL between its cells, so a column is as large as its text."""

    def __init__(self, cells: Iterable[str] = ()) -> None:
        self._packed: list[str] = []
        self._rows = 0
        for block in in_blocks(cells):
            self.add_block([cell.replace("\0", " ") for cell in block])

    def add_block(self, block: Sequence[str]) -> None:
        """Append cells that hold no NUL. Only the last block may be shorter than `BLOCK_ROWS`."""
        self._packed.append("\0".join(block))
        self._rows += len(block)

    def __len__(self) -> int:
        return self._rows

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.blocks())

    def __getitem__(self, row: int) -> str:
        return self.block(row // BLOCK_ROWS)[row % BLOCK_ROWS]

    def block(self, index: int) -> list[str]:
        return self._packed[index].split("\0")

    def blocks(self) -> Iterator[list[str]]:
        return map(self.block, range(-(-len(self) // BLOCK_ROWS)))

    def take(self, rows: np.ndarray) -> Cells:
        """The cells of some rows, which are in rising order."""
        parts = np.split(rows % BLOCK_ROWS, np.searchsorted(rows, np.arange(BLOCK_ROWS, len(self), BLOCK_ROWS)))
        return Cells(block[row] for block, part in zip(self.blocks(), parts, strict=True) for row in part.tolist())

    def sample(self, count: int = 1000) -> list[str]:
        """Cells from all over the column, which may be sorted."""
        indices = np.unique(np.linspace(0, (len(self) - 1) // BLOCK_ROWS, _SAMPLE_BLOCKS).astype(int)).tolist()
        cells = [cell for index in indices for cell in self.block(index)]
        return [cells[row] for row in np.linspace(0, len(cells) - 1, min(count, len(cells))).astype(int)]

    def holds(self, pattern: str) -> bool:
        """Whether a regular expression is found in some cell. NUL stands before and after each."""
        return any(re.search(pattern, f"\0{packed}\0") for packed in self._packed)

    def mentions(self, words: Sequence[str]) -> bool:
        """Whether some cell holds one of these, in any letter case. It is many times faster than `holds`."""
        return any(word in packed for packed in map(str.lower, self._packed) for word in words)

    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The different cells in the order in which they first appear, and each row's place among them."""
        places: dict[str, int] = defaultdict(itertools.count().__next__)
        codes = np.fromiter(map(places.__getitem__, self), np.int32, len(self))
        return list(places), codes

    def parse(self, decimal: str) -> tuple[np.ndarray, np.ndarray]:
        """The values, with NaN where a cell is missing or text; and whether each is text."""
        values, is_text = np.empty(len(self)), np.zeros(len(self), bool)
        for start, block in zip(range(0, len(self), BLOCK_ROWS), self.blocks(), strict=True):
            values[start : start + len(block)], text_rows = parse_column(block, decimal)
            is_text[start:][text_rows] = True
        return values, is_text


class NumberCells(Cells):
    """A column that came as numbers. It is spelt out only where text is asked for."""

    def __init__(self, values: np.ndarray) -> None:
        super().__init__()
        self._values, self._rows = values, len(values)

    def block(self, index: int) -> list[str]:
        return [spell_number(value) for value in self._values[index * BLOCK_ROWS : (index + 1) * BLOCK_ROWS]]

    def take(self, rows: np.ndarray) -> Cells:
        return NumberCells(self._values[rows])

    def parse(self, decimal: str) -> tuple[np.ndarray, np.ndarray]:
        return self._values.astype(np.float64), np.zeros(len(self), bool)


def spell_number(value: float | np.number) -> str:
    """As a CSV file has it. A whole number has no fraction, since one gap turns a frame's integers into floats."""
    return "" if value != value else str(value).removesuffix(".0")
