"""ONNX's recurrent layers. They differ only in their step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.element_types import widened
from netbuilder.ops.onnx.table import defines

Direction = Literal["forward", "reverse", "bidirectional"]
Activations = Sequence[Literal["Relu", "Sigmoid", "Tanh"]]
Step = Callable[..., Sequence[Tensor]]
"""From the direction's number, the input's share of the gates, and the states, to the next states."""


def _functions(
    given: Sequence[str], usual: Sequence[str], direction: str, clip: float | None
) -> list[list[Callable[[Tensor], Tensor]]]:
    """The activations of each direction."""
    count = 2 if direction == "bidirectional" else 1
    names = list(given) or list(usual) * count
    if len(names) < count * len(usual):
        raise ArgumentError(f"it needs {count * len(usual)} activations, but names {len(names)}")

    def function(name: str) -> Callable[[Tensor], Tensor]:
        return lambda x: getattr(g, name.lower())(x if clip is None else g.clip(x, -clip, clip))

    return [list(map(function, names[way * len(usual) : (way + 1) * len(usual)])) for way in range(count)]


def _biases(b: Tensor | None, r: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the input and of the state, each (directions, gates)."""
    gates = r.shape[1]
    both = g.full((r.shape[0], 2 * gates), 0, widened(r).dtype) if b is None else widened(b)
    return both[:, :gates], both[:, gates:]


def _run(
    step: Step,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    units: int,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    direction: str,
    layout: int,
) -> list[Tensor]:
    """The first state at every step, and all states at the end. Beyond its length, a row rests and gives zeros."""
    reverses = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if x.ndim != 3 or w.shape[0] != len(reverses):
        raise ShapeError(f"a {direction} layer cannot take the input {x.shape} with the weights {w.shape}")
    steps = widened(x.transpose(1, 0, 2) if layout else x)
    time, batch, _ = steps.shape
    are_inside = []
    if lengths is not None:
        message = "the length {value} at {index} is not within the sequence"
        ends = g.check(lengths, (lengths >= 0) & (lengths <= time), message)
        are_inside = [(g.arange(time, ends.dtype)[:, None] < ends)[:, :, None]]

    def one_way(way: int) -> list[Tensor]:
        def advance(*values: Tensor) -> list[Tensor]:
            before, (gates, *inside) = values[: len(initial)], values[len(initial) :]
            after = step(way, gates, *before)
            if not inside:
                return [*after, after[0]]
            kept = [g.where(inside[0], new, old) for new, old in zip(after, before, strict=True)]
            return [*kept, g.where(inside[0], after[0], 0)]

        zeros = g.full((batch, units), 0, steps.dtype)
        first = [zeros if s is None else widened(s[:, way] if layout else s[way]) for s in initial]
        last, history = g.scan(advance, first, [steps @ widened(w[way]).T + bias[way], *are_inside], reverses[way])
        return [*history, *last]

    y, *states = (g.stack(ways, -3).astype(x.dtype) for ways in zip(*map(one_way, range(len(reverses))), strict=True))
    return [y.transpose(2, 0, 1, 3), *(s.transpose(1, 0, 2) for s in states)] if layout else [y, *states]


@defines("RNN", data=(0, 1, 2, 3, 5))
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    /,
    activations: Activations = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    functions = _functions(activations, ["Tanh"], direction, clip)

    def step(way: int, gates: Tensor, h: Tensor) -> list[Tensor]:
        return [functions[way][0](gates + h @ widened(r[way]).T)]

    return _run(step, x, w, g.add(*_biases(b, r)), r.shape[2], lengths, [h], direction, layout)


@defines("GRU", data=(0, 1, 2, 3, 5))
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    /,
    activations: Activations = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    functions, n = _functions(activations, ["Sigmoid", "Tanh"], direction, clip), r.shape[2]
    input_bias, state_bias = _biases(b, r)

    def step(way: int, gates: Tensor, h: Tensor) -> list[Tensor]:
        (gate, squash), matrix, bias = functions[way], widened(r[way]).T, state_bias[way]
        own = h @ matrix + bias if linear_before_reset else h @ matrix[:, : 2 * n] + bias[: 2 * n]
        keep, reset = gate(gates[:, :n] + own[:, :n]), gate(gates[:, n : 2 * n] + own[:, n : 2 * n])
        past = reset * own[:, 2 * n :] if linear_before_reset else (reset * h) @ matrix[:, 2 * n :] + bias[2 * n :]
        return [(1 - keep) * squash(gates[:, 2 * n :] + past) + keep * h]

    return _run(step, x, w, input_bias, n, lengths, [h], direction, layout)


@defines("LSTM", data=(0, 1, 2, 3, 5, 6, 7))
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    /,
    activations: Activations = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    functions, n = _functions(activations, ["Sigmoid", "Tanh", "Tanh"], direction, clip), r.shape[2]

    def step(way: int, gates: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        gate, squash, _ = functions[way]
        sums = g.split(gates + h @ widened(r[way]).T, [n] * 4, 1)

        def opening(place: int, cell: Tensor) -> Tensor:
            if peepholes is None:
                return gate(sums[place])
            return gate(sums[place] + cell * widened(peepholes[way, place * n : (place + 1) * n]))

        enter = opening(0, c)
        c = (1 - enter if input_forget else opening(2, c)) * c + enter * squash(sums[3])
        return [opening(1, c) * unclipped[way][2](c), c]

    unclipped = _functions(activations, ["Sigmoid", "Tanh", "Tanh"], direction, None)
    return _run(step, x, w, g.add(*_biases(b, r)), n, lengths, [h, c], direction, layout)
