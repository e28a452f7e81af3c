"""The numba-jitted executor: it walks a tape of forward, backward and update kernels, for many steps in one call.

The calling thread leads. For a row worth splitting it posts a share in each worker's mailbox, does its own, and then
takes back whatever no worker has started. So it never waits for a thread that is asleep, descheduled or lost in a
fork, and who ran a share does not change a bit of the result.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numba import njit

from netbuilder.kernels.intrinsics import (
    FLUSH_DENORMALS,
    call,
    exchange,
    float_mode,
    observe,
    pause,
    pointer,
    publish,
    set_float_mode,
    swap_if,
)
from netbuilder.runtime import layout

Function = Callable[[int, int, int, int], int]
_inline = njit(inline="always", error_model="numpy")

# A waiting thread spins, then offers its core to others, and after that sleeps between looks.
_SPINS = 400
_YIELDS = 4000
_NAP_MICROSECONDS = 50


@_inline
def _back_off(team: int, tries: int) -> None:
    if tries < _SPINS:
        pause()
    else:
        function = layout.YIELD if tries < _SPINS + _YIELDS else layout.SLEEP
        call(pointer(team, np.int64)[function], _NAP_MICROSECONDS, 0, 0, 0)


@_inline
def _mailbox(team: int, share: int) -> int:
    return team + 8 * (layout.MAILBOXES + layout.SPACING * (share - 1))


@_inline
def _run_share(row: int, share: int) -> None:
    fields = pointer(row, np.int64)
    units, shares = fields[layout.UNITS], fields[layout.SHARES]
    begin, end = units * share // shares, units * (share + 1) // shares
    scratch = fields[layout.SCRATCH] + share * fields[layout.SCRATCH_BYTES]
    call(fields[layout.KERNEL], row + 8 * layout.HEADER, begin, end, scratch)


@_inline
def _run_together(row: int, team: int, workers: int) -> None:
    shares = pointer(row, np.int64)[layout.SHARES]
    posted = min(workers, shares - 1)
    for share in range(1, posted + 1):
        publish(_mailbox(team, share), row)
    for turn in range(shares):
        share = (shares - turn) % shares  # Its own, then those of no worker, then the posted ones.
        if share == 0 or share > posted or swap_if(_mailbox(team, share), row, layout.EMPTY):
            _run_share(row, share)
    for share in range(1, posted + 1):
        tries = 0
        while observe(_mailbox(team, share)) != layout.EMPTY:
            _back_off(team, tries)
            tries += 1


@_inline
def _now(team: int, clock: int) -> int:
    call(pointer(team, np.int64)[layout.CLOCK], pointer(clock, np.int64)[2], clock, 0, 0)
    return pointer(clock, np.int64)[0] * 1_000_000_000 + pointer(clock, np.int64)[1]


def lead() -> Function:
    def run_steps(first_row: int, steps: int, team: int, clock: int) -> int:
        """Returns the address of the row that failed, or 0.

        `team` is 0 if no row is split. To profile, `clock` points to a `team.new_clock()`.
        """
        has_team = team != 0 and exchange(team + 8 * layout.IN_USE, 1) == 0
        workers = observe(team + 8 * layout.WORKERS) if has_team else 0
        mode = float_mode()
        set_float_mode(mode | FLUSH_DENORMALS)
        failed = 0
        while steps > 0 and not failed:
            steps -= 1
            row = first_row
            while row:
                fields = pointer(row, np.int64)
                following = fields[layout.NEXT]
                started = _now(team, clock) if clock else 0
                if fields[layout.SHARES] > 1:
                    _run_together(row, team, workers)
                elif call(
                    fields[layout.KERNEL], row + 8 * layout.HEADER, 0, fields[layout.UNITS], fields[layout.SCRATCH]
                ):
                    following = fields[layout.ON_SIGNAL]
                    if not following:
                        failed, fields[layout.STEPS_LEFT] = row, steps
                if clock:
                    fields[layout.NANOSECONDS] += _now(team, clock) - started
                row = following
        set_float_mode(mode)
        if has_team:
            publish(team + 8 * layout.IN_USE, 0)
        return failed

    return run_steps


def follow() -> Function:
    def serve(team: int, share: int, _: int, __: int) -> int:
        """Take shares until the team has been idle for a while."""
        mailbox, mode, tries = _mailbox(team, share), float_mode(), 0
        set_float_mode(mode | FLUSH_DENORMALS)
        while not observe(team + 8 * layout.LEAVE):
            row = observe(mailbox)
            if row != layout.EMPTY and swap_if(mailbox, row, layout.TAKEN):
                _run_share(row, share)
                publish(mailbox, layout.EMPTY)
                tries = 0
            elif tries < _SPINS + _YIELDS or observe(team + 8 * layout.IN_USE):
                _back_off(team, tries)
                tries += 1
            else:
                break
        set_float_mode(mode)
        return 0

    return serve
