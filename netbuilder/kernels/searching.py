"""Sorting and hashing, for numba. `jitted` describes the arguments."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from netbuilder.kernels.intrinsics import pointer

Function = Callable[[int, int, int, int], int]


def argsort(key_type: type) -> Function:
    def merge_sort(arguments: int, begin: int, end: int, scratch: int) -> int:
        given = pointer(arguments, np.int64)
        all_keys, columns = pointer(given[0], key_type), given[2]
        for row in range(begin, end):
            start, out = row * columns, given[1] + 4 * row * columns
            source, target = pointer(out, np.int32), pointer(scratch, np.int32)
            for i in range(columns):
                source[i] = i
            run = 1
            while run < columns:
                left = right = middle = stop = 0
                for i in range(columns):
                    if i == stop:
                        left, middle, stop = i, min(i + run, columns), min(i + 2 * run, columns)
                        right = middle
                    takes_right = left == middle
                    if left < middle and right < stop:
                        a, b = all_keys[start + source[left]], all_keys[start + source[right]]
                        takes_right = b < a or (a != a and b == b)
                    target[i] = source[right if takes_right else left]
                    right += takes_right
                    left += not takes_right
                source, target, run = target, source, 2 * run
            for i in range(columns):
                pointer(out, np.int32)[i] = source[i]
        return 0

    return merge_sort


def first_occurrence(key_type: type) -> Function:
    def probe(arguments: int, begin: int, end: int, scratch: int) -> int:
        given = pointer(arguments, np.int64)
        keys, out, count, bits = pointer(given[0], key_type), pointer(given[1], np.int32), given[2], given[3]
        table, last = pointer(scratch, np.int32), (1 << bits) - 1
        for slot in range(last + 1):
            table[slot] = -1
        for i in range(count):
            slot = (keys[i] * 0x2545F4914F6CDD1D) >> (64 - bits) & last
            while table[slot] >= 0 and keys[table[slot]] != keys[i]:
                slot = (slot + 1) & last
            if table[slot] < 0:
                table[slot] = i
            out[i] = table[slot]
        return 0

    return probe
