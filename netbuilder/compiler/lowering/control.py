"""Branches and loops become jumps on the tape. A body is planned once, and only for the results that are read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from netbuilder.compiler.emitter import Emitter, emit_graph, lowers
from netbuilder.compiler.nests import BYTES_PER_CYCLE, emit_copy
from netbuilder.compiler.program import Failure, Program
from netbuilder.compiler.strided import Strided
from netbuilder.graph.control import Cond, While
from netbuilder.graph.recurrence import Scan
from netbuilder.graph.regions import Body
from netbuilder.graph.tensor import Tensor, toposort
from netbuilder.kernels.jumps import BeginTrip, EndTrip, Jump, Periodic
from netbuilder.kernels.scans import SignalUnlessAll
from netbuilder.runtime.tape import Address, Buffer, Mentions, Row, Window

Assignments = list[tuple[Tensor, Strided]]

_CYCLES_BETWEEN_PAUSES = 30_000_000
_CYCLES_PER_ROW, _FLOPS_PER_CYCLE = 20, 8


def _stored(e: Emitter, x: Tensor) -> Strided:
    place = e.place(x)
    return e.dense(x) if place.buffer is None else place


def _jump(program: Program) -> Row:
    return program.emit(Jump(), {"taken": 1})


def _jump_unless(program: Program, flag: Strided) -> Row:
    return program.emit(SignalUnlessAll(), {"flags": flag.address, "count": 1})


def _land(program: Program, *jumps: Row) -> Row:
    here = program.emit(Jump(), {"taken": 0})
    for jump in jumps:
        jump.on_signal = here
    return here


@lowers(Cond, may_fail=True, free_sizes=True)
def _cond(e: Emitter, node: Tensor, cond: Cond) -> None:
    test, *arguments = (_stored(e, x) for x in node.inputs)
    homes = [e.result(node, position) for position in range(len(cond.then.outputs))]

    def emit(body: Body, places: Sequence[Strided]) -> None:
        wanted = [(x, home) for x, home in zip(body.outputs, homes, strict=True) if home is not None]
        emit_graph(e.program, dict(zip(body.parameters, places, strict=True)), wanted)

    count = len(cond.then.parameters)
    to_otherwise = _jump_unless(e.program, test)
    emit(cond.then, arguments[:count])
    to_end = _jump(e.program)
    _land(e.program, to_otherwise)
    emit(cond.otherwise, arguments[count:])
    _land(e.program, to_end)


def _start_states(e: Emitter, node: Tensor, body: Body, count: int, also: Iterable[Tensor]) -> dict[int, Strided]:
    """Give their first values to the states that the results or `also` need. Returns where each is updated in place."""
    finals = {position: e.result(node, position) for position in range(count)}
    needed = {*also, *(body.parameters[position] for position, home in finals.items() if home is not None)}
    places: dict[int, Strided] = {}
    while needed:
        reached = set(toposort(needed))
        found = [position for position in range(count) if body.parameters[position] in reached - set(_of(body, places))]
        for position in found:
            first = node.inputs[position]
            places[position] = finals[position] or e.program.temporary(first.shape, first.dtype)
            emit_copy(e.program, e.place(first), places[position])
        needed = {body.outputs[position] for position in found}
    return places


def _of(body: Body, states: Mapping[int, Strided]) -> dict[Tensor, Strided]:
    return {body.parameters[position]: place for position, place in states.items()}


def _emit_trip(
    program: Program, changing: Mapping[Tensor, Strided], fixed: Mapping[Tensor, Strided], assignments: Assignments
) -> Program:
    """One trip, as a program of its own. Its setup is the work on the `fixed` inputs, which one trip does for all."""
    trip = Program(program.target, program.threads, {place.buffer for place in fixed.values() if place.buffer})
    emit_graph(trip, {**changing, **fixed}, assignments, hoist=True)
    return trip


def _pause_now_and_then(program: Program, trip: Sequence[Row]) -> None:
    """So that Ctrl-C can end a loop that does not. Like a check, a loop comes before every change of state."""
    cycles = sum(_CYCLES_PER_ROW + row.flops / _FLOPS_PER_CYCLE + row.traffic / BYTES_PER_CYCLE for row in trip)
    period = math.trunc(_CYCLES_BETWEEN_PAUSES / (_CYCLES_PER_ROW + cycles))
    program.emit(Periodic(), {"calls": Address(Buffer(8, data=bytes(8))), "period": period}).pauses = True


@lowers(While, may_fail=True, free_sizes=True)
def _while(e: Emitter, node: Tensor, loop: While) -> None:
    program, body, count = e.program, loop.body, len(loop.body.outputs)
    fixed = {x: _stored(e, source) for x, source in zip(body.parameters[count:], node.inputs[count:], strict=True)}
    states = _start_states(e, node, body, count, body.parameters[:1])
    trip = _emit_trip(program, _of(body, states), fixed, [(body.outputs[i], place) for i, place in states.items()])
    never = _jump_unless(program, states[0])
    program.rows += trip.setup
    top = _land(program)
    program.rows += trip.rows
    program.failures.update(trip.failures)
    no_more = _jump_unless(program, states[0])
    _pause_now_and_then(program, trip.rows)
    _jump(program).on_signal = top
    _land(program, never, no_more)


@lowers(Scan, may_fail=True, free_sizes=True)
def _scan(e: Emitter, node: Tensor, scan: Scan) -> None:
    program, body, windows = e.program, scan.body, list[Window]()

    def present_step(sequence: Strided) -> Strided:
        assert sequence.buffer is not None
        stride = sequence.strides[0] * sequence.dtype.itemsize
        first = Address(sequence.buffer, sequence.address.offset + scan.reverse * (scan.length - 1) * stride)
        windows.append(Window(sequence.buffer.nbytes, first=first, stride=-stride if scan.reverse else stride))
        return Strided(windows[-1], sequence.shape[1:], sequence.strides[1:], sequence.dtype)

    histories = [(x, e.result(node, position)) for position, x in enumerate(body.values, scan.states)]
    stores = [(x, present_step(history)) for x, history in histories if history is not None]
    rows, fixed = {}, {}
    for x, source, is_stepped in list(zip(body.parameters, node.inputs, scan.stepped, strict=True))[scan.states :]:
        if is_stepped:
            rows[x] = present_step(_stored(e, source))
        else:
            fixed[x] = _stored(e, source)
    states = _start_states(e, node, body, scan.states, [x for x, _ in stores])
    updates = [(body.outputs[position], place) for position, place in states.items()]
    trip = _emit_trip(program, {**_of(body, states), **rows}, fixed, stores + updates)

    counter = program.temporary((), np.dtype(np.int64))
    emit_copy(program, program.constant(np.array(0, np.int64)), counter)
    program.rows += trip.setup
    top = program.emit(BeginTrip(), {"trip": counter.address, "table": Mentions(windows)})
    program.rows += trip.rows
    program.emit(EndTrip(), {"trip": counter.address, "trips": scan.length}).on_signal = top
    for row in trip.rows:  # The profiler adds up the time of all trips.
        row.flops, row.traffic = row.flops * scan.length, row.traffic * scan.length
    for row, failure in trip.failures.items():
        program.failures[row] = functools.partial(_failure_on_trip, failure, windows, counter)


def _failure_on_trip(
    failure: Failure, windows: Sequence[Window], counter: Strided, read: Callable[[Strided], np.ndarray]
) -> Exception:
    """The error of a check in a scan, which may have to read a tensor where a window stood when it failed."""

    def read_on_trip(place: Strided) -> np.ndarray:
        if isinstance(window := place.buffer, Window) and window in windows:
            start = window.first.offset + int(read(counter)) * window.stride
            place = place._replace(buffer=window.first.buffer, offset=place.offset + start // place.dtype.itemsize)
        return read(place)

    return failure(read_on_trip)
