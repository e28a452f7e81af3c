"""How a matrix product is cut into blocks for the caches and the threads. No choice here changes a bit of it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from netbuilder.kernels.target import first_level_cache_bytes, second_level_cache_bytes

_BLOCK_ROWS = 48  # A multiple of every tile's height and every vector's width.
_BLOCK_COLUMNS = 256
_WIDE_B_BYTES = 1 << 19  # Where the second-level cache is smaller than this, the third is quick.
_WIDE_COLUMNS = 1024
_SHALLOW = 32  # With no more depth, storing the result is most of the work.
_DEEPEST_BLOCK = 1024
_LEAST_SLICED_DEPTH = 512
_SLICE_DEPTH = 128


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def even_block(count: int, most: int, multiple: int = 1, parts: int = 1) -> int:
    """A size of about `most` or less that cuts `count` into equal blocks, a multiple of `parts` of them."""
    blocks = round_up(-(-count // most), parts)
    return round_up(-(-count // blocks), multiple)


class Blocks(NamedTuple):
    """The sums of `rows` by `columns` are built up in slices of `depth`, one `panel` of columns at a time.

    The rows are first cut into `bands`, one for each thread.
    """

    rows: int
    columns: int
    depth: int
    panel: int
    bands: int = 1


@dataclass(frozen=True)
class Product:
    """`count` products of [m, depth] by [depth, n], for `shares` threads whose widest tile has `widest` columns."""

    count: int
    m: int
    n: int
    depth: int
    itemsize: int
    lanes: int
    widest: int
    shares: int

    def blocks(self, is_a_transposed: bool, is_b_packed: bool, updates: bool, panel: int = 0) -> Blocks:
        """A product `updates` if its epilogue changes arrays in place, as that of a weight's gradient does.

        A B that is packed for any number of rows has its `panel` already.
        """
        is_deep = self.depth >= _LEAST_SLICED_DEPTH and max(self.m, self.n) >= self.shares * self.widest
        if is_deep and is_a_transposed and self.count == 1 and not is_b_packed:
            return self._square_blocks()
        is_banded = self.count == 1 and self.m >= 4 * self.shares and self.depth <= _DEEPEST_BLOCK and not is_b_packed
        if is_banded and (updates or self.depth <= _SHALLOW):
            return self._wide_blocks()
        return self._low_blocks(is_b_packed, panel)

    @property
    def _cache(self) -> int:
        """How many elements a core's second-level cache holds."""
        return second_level_cache_bytes() // self.itemsize

    def _square_blocks(self) -> Blocks:
        """For a weight's gradient over many rows: large blocks of sums stay in the cache as A and B stream by."""
        fitting_depth = first_level_cache_bytes() // (2 * self.widest * self.itemsize)  # Half of it for a panel.
        depth = even_block(self.depth, min(fitting_depth, _SLICE_DEPTH))
        columns = even_block(self.n, _BLOCK_COLUMNS, self.lanes, 1 if self.m > self.n else self.shares)
        fitting_rows = max(_BLOCK_ROWS, self._cache * 3 // 4 // (columns + 2 * depth))
        return self._with_rows(fitting_rows, columns, depth, even_block(columns, self.widest, self.lanes))

    def _wide_blocks(self) -> Blocks:
        """Each thread has a band of whole rows. Cores that write parts of one row prefetch each other's lines away."""
        fitting_columns = max(self._cache * 2 // 5, _WIDE_B_BYTES // self.itemsize) // self.depth
        columns = even_block(self.n, min(max(fitting_columns, self.widest), _WIDE_COLUMNS), self.widest)
        columns = min(columns, round_up(self.n, self.lanes))
        most, band = _BLOCK_ROWS // (1 + (columns > _BLOCK_COLUMNS)), self.band_rows(self.shares)
        rows = most if band >= 4 * most else min(band, even_block(band, most, 2))
        return Blocks(rows, columns, self.depth, even_block(columns, self.widest, self.lanes), self.shares)

    def band_rows(self, bands: int) -> int:
        return min(self.m, round_up(-(-self.m // bands), 2))

    def _low_blocks(self, is_b_packed: bool, panel: int) -> Blocks:
        """A block of B stays in the cache, and a few rows of A at a time pass over it."""
        m, n, shares, widest = self.m, self.n, self.shares, self.widest
        depth = even_block(self.depth, _DEEPEST_BLOCK)
        # Threads split the rows, which keeps each sample on one core, unless too few would be left to repay packing.
        parts = min(-(-shares * _BLOCK_ROWS // (self.count * m)), shares, max(1, 2 * n // widest))
        if is_b_packed and m >= 8 * shares and 2 * self.depth * n <= self._cache:
            parts = 1
        fitting_columns = max(widest, self._cache * 2 // 5 // depth // widest * widest)
        most_columns = min(fitting_columns, n if n <= 2 * _BLOCK_COLUMNS else _BLOCK_COLUMNS)
        columns = even_block(n, most_columns, self.lanes, math.gcd(shares, parts))
        panel = panel or even_block(columns, widest, self.lanes)
        # With several slices of depth, B is packed again for each block of rows.
        most_rows = _BLOCK_ROWS if depth == self.depth else 5 * _BLOCK_ROWS
        if self.count >= 4 * shares and m <= 2 * _BLOCK_ROWS:  # The stack alone gives the threads enough units.
            most_rows = max(most_rows, m)
        return self._with_rows(most_rows, round_up(columns, panel) if is_b_packed else columns, depth, panel)

    def _with_rows(self, most: int, columns: int, depth: int, panel: int) -> Blocks:
        """Choose the rows so that each thread gets as many blocks as any other."""
        parts = self.shares // math.gcd(self.shares, self.count * -(-self.n // columns))
        is_even = self.m >= 16 * most or (parts == 1 and most == _BLOCK_ROWS)
        return Blocks(min(self.m, most if is_even else even_block(self.m, most, 2, parts)), columns, depth, panel)
