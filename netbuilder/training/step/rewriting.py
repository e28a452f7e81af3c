"""Changes to a recorded pass: other bodies for some operators, and second copies of them under other names."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.graph.reductions import intercepting_sums
from netbuilder.training.state import hidden
from netbuilder.training.step.analysis import Sum, noting_sums

Body = Callable[..., Any]
AddUp = Callable[[g.Tensor], g.Tensor]
SumEdit = Callable[..., g.Tensor]
"""Called as `edit(sum, x, add_up, *extra)` in place of `add_up(x)`."""


def call_body(instruction: ex.Instruction, inputs: Sequence[g.Tensor], op: Any, keywords: Mapping[str, Any]) -> Any:
    return instruction.schema.body(*inputs, **keywords, **({"op": op} if instruction.schema.takes_context else {}))


def with_body(instruction: ex.Instruction, body: Body, *extra: str) -> ex.Instruction:
    """`body` gets the `extra` blobs after its inputs. A gradient, being derived, changes as its operator does."""
    derivation = instruction.derivation
    count = derivation.inputs if derivation else len(instruction.inputs)
    return dataclasses.replace(
        instruction,
        schema=dataclasses.replace(instruction.schema, body=body),
        inputs=(*instruction.inputs[:count], *extra, *instruction.inputs[count:]),
        derivation=derivation and dataclasses.replace(derivation, inputs=count + len(extra)),
    )


def as_floats(x: g.Tensor) -> g.Tensor:
    return x if x.dtype.kind == "f" else x.astype(np.float32)


def with_sums(
    instructions: Iterable[ex.Instruction], sums: Collection[Sum], edit: SumEdit, *extra: str
) -> list[ex.Instruction]:
    """The instructions, in which `edit` takes the place of these sums."""
    streams = {each.stream for each in sums}
    return [
        with_body(x, _editing(x, sums, edit, len(extra)), *extra) if x.stream in streams else x for x in instructions
    ]


def _editing(instruction: ex.Instruction, sums: Collection[Sum], edit: SumEdit, extras: int) -> Body:
    own = {each.number: each for each in sums if each.stream == instruction.stream}

    def body(*inputs: g.Tensor, op: Any, **keywords: Any) -> Any:
        numbers, split = itertools.count(), len(inputs) - extras

        def hook(x: g.Tensor, add_up: AddUp) -> g.Tensor:
            found = own.get(next(numbers))
            return add_up(x) if found is None else edit(found, x, add_up, *inputs[split:])

        with intercepting_sums(hook):
            return call_body(instruction, inputs[:split], op, keywords)

    return body


def with_sum_shown(instructions: Iterable[ex.Instruction], total: Sum, output: str) -> list[ex.Instruction]:
    """Adds an instruction that writes one of the sums within an operator. The compiler merges the work of the two."""

    def showing(instruction: ex.Instruction) -> ex.Instruction:
        def body(*inputs: g.Tensor, op: Any, **keywords: Any) -> g.Tensor:
            with noting_sums() as sums:
                call_body(instruction, inputs, op, keywords)
            return sums[total.number]

        changed = with_body(instruction, body)
        return dataclasses.replace(changed, outputs=(output,), recorded=(instruction.recorded[0], (output,)))

    return [y for x in instructions for y in ([showing(x), x] if x.stream == total.stream else [x])]


def shadowed(
    instructions: Sequence[ex.Instruction],
    purpose: str,
    changed: Sequence[ex.Instruction] = (),
    renamed: Mapping[str, str] = {},
) -> tuple[list[ex.Instruction], dict[str, str]]:
    """The instructions, with a second pass woven in; and the names under which that one leaves the blobs.

    The second pass takes `changed` in place of the instructions, and the blobs `renamed` for their keys, also when it
    writes them. Only what comes out otherwise is copied.
    """
    names, woven = dict(renamed), []
    for place, (instruction, twin) in enumerate(zip(instructions, changed or instructions, strict=True)):
        if instruction.outputs and (twin is not instruction or not names.keys().isdisjoint(twin.inputs)):
            inputs = [names.get(name, name) for name in twin.inputs]
            names |= {name: renamed.get(name, hidden(f"{purpose} {place}", name)) for name in twin.outputs}
            woven.append(
                dataclasses.replace(twin.renamed(inputs, map(names.__getitem__, twin.outputs)), remembers=False)
            )
        else:
            for name in instruction.outputs:
                names.pop(name, None)
        woven.append(instruction)
    return woven, names


def held_still(instructions: Iterable[ex.Instruction], names: Collection[str]) -> list[ex.Instruction]:
    """An operator whose running state is all among `names` uses that state, as it does in test mode."""

    def changed(instruction: ex.Instruction) -> ex.Instruction:
        if instruction.nested:
            nested = {key: held_still(inner, names) for key, inner in instruction.nested.items()}
            return dataclasses.replace(instruction, nested=nested)
        outputs = instruction.recorded[1]
        state = [outputs[place] for place in instruction.schema.state if place < len(outputs)]
        is_still = state and all(name in names for name in state)
        return dataclasses.replace(instruction, is_frozen=True) if is_still else instruction

    return list(map(changed, instructions))
