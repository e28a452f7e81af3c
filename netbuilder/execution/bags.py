"""Pads bags of ids to a capacity, so that a number of ids that changes with each batch needs no new plan."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from netbuilder.compiler import Memory
from netbuilder.execution.instructions import Instruction, free_inputs
from netbuilder.execution.runner import Runner
from netbuilder.execution.store import Store

_PATIENCE = 2
"""So many different counts are planned exactly: a full batch and a last one are no reason to pad."""


def pad_into(memory: Memory, name: str, parts: Sequence[np.ndarray], dtype: np.dtype, fill: int) -> None:
    """Store `parts` one after the other, and `fill` up to a capacity that few other sizes would change."""
    count, capacity = sum(map(len, parts)), len(memory[name]) if name in memory else -1
    if not count <= capacity <= 8 * count + 1024:
        capacity = count + count // 8 + 16
    padded = memory.writable(name, (capacity, *parts[0].shape[1:]), dtype)
    np.concatenate(parts, out=padded[:count], casting="unsafe")
    padded[count:] = fill


def _padded_outputs(instruction: Instruction) -> list[str]:
    """The outputs that have a row for each id."""
    if instruction.derivation is None:
        in_place = {instruction.inputs[place] for place in instruction.schema.ragged if place < len(instruction.inputs)}
        return [name for name in instruction.outputs if name in in_place]
    places = (*instruction.derivation.sparse, *instruction.schema.ragged)
    return [
        name for place, name in zip(instruction.derivation.wanted, instruction.outputs, strict=True) if place in places
    ]


def _trace(instructions: Sequence[Instruction], fed: set[str]) -> tuple[dict[str, str], list[list[str]]] | None:
    """For each blob that would be padded, the input whose count it has; and the inputs whose counts must agree.

    None unless every ragged input of every instruction is padded, and nothing else reads a padded blob.
    """
    source = {name: name for name in fed}
    groups = []
    for instruction in instructions:
        ragged = [name for place, name in enumerate(instruction.inputs) if place in instruction.schema.ragged]
        others = [name for place, name in enumerate(instruction.inputs) if place not in instruction.schema.ragged]
        padded = _padded_outputs(instruction) if ragged else []
        if any(name not in source for name in ragged) or any(name in source for name in others):
            return None
        if any(name in fed or (name in source and name not in padded) for name in instruction.outputs):
            return None
        if ragged:
            groups.append([source[name] for name in ragged])
            source.update(dict.fromkeys(padded, source[ragged[0]]))
    return source, groups


def _can_be_padded(array: np.ndarray) -> bool:
    """Not if the ids end in a -1 of the user's, which would pass for padding."""
    if array.ndim and array.dtype.kind == "i":
        return not (array.size and array.flat[-1] == -1)
    return array.ndim > 0 and array.dtype.kind == "f"


class BagPadding:
    """Copies the fed ids of one net into padded blobs, and shows its padded results cut to their true length."""

    def __init__(
        self, instructions: Sequence[Instruction], store: Store, source: dict[str, str], groups: list[list[str]]
    ) -> None:
        self.instructions, self.store, self.source = instructions, store, source
        self.fed = sorted(set(source.values()))
        self.groups = [group for group in groups if len(set(group)) > 1]
        self.seen: set[tuple[int, ...]] = set()
        self.exact: Runner | None = None
        self.padded: Runner | None = None
        self.aliases: dict[str, str] = {}
        self.is_active = False
        self.version = -1

    @classmethod
    def of(cls, instructions: Sequence[Instruction], store: Store) -> BagPadding | None:
        """None if the instructions read no bags, or cannot take padding."""
        ragged = {
            name
            for instruction in instructions
            for place, name in enumerate(instruction.inputs)
            if place in instruction.schema.ragged
        }
        fed = ragged.intersection(free_inputs(instructions))
        traced = (
            _trace(instructions, fed)
            if fed and not any(instruction.host and not instruction.inputs for instruction in instructions)
            else None
        )
        return None if traced is None else cls(instructions, store, *traced)

    def prepare(self, runner: Runner) -> Runner:
        """The runner for what is fed now."""
        memory = self.store.memory
        if self.version == memory.version and not self.is_active:
            return runner
        self.version, self.exact = memory.version, self.exact or runner
        arrays = {name: memory.get(name) for name in self.fed}
        counts = {name: len(x) for name, x in arrays.items() if x is not None and _can_be_padded(x)}
        # Bad input takes the exact path, whose errors speak of the true shapes.
        is_sound = len(counts) == len(arrays) and all(len({counts[name] for name in g}) == 1 for g in self.groups)
        if is_sound and len(self.seen) <= _PATIENCE:
            self.seen.add(tuple(counts.values()))
        self.is_active = is_sound and len(self.seen) > _PATIENCE
        chosen = self._padded_runner(self.exact) if self.is_active else self.exact
        if self.is_active:
            self._pad()
        if chosen is not runner:
            memory.put(chosen.clock.seed, memory[runner.clock.seed])
            memory.put(chosen.clock.step, memory[runner.clock.step])
        return chosen

    def _padded_runner(self, exact: Runner) -> Runner:
        if self.padded is None:
            names = self.aliases = {name: exact.hidden(name, "padded") for name in self.source}
            instructions = [
                s.renamed((names.get(x, x) for x in s.inputs), (names.get(x, x) for x in s.outputs))
                for s in self.instructions
            ]
            self.padded = Runner(instructions, self.store, padded=True, also_keep=names.values())
        return self.padded

    def _pad(self) -> None:
        memory = self.store.memory
        for name in self.fed:
            array = memory[name]
            pad_into(memory, self.aliases[name], [array], array.dtype, -1 if array.dtype.kind == "i" else 0)

    def publish(self) -> None:
        memory = self.store.memory
        for name, fed in self.source.items() if self.is_active else ():
            if name != fed:
                memory.borrow(name, memory[self.aliases[name]][: len(memory[fed])])

    def close(self) -> None:
        for runner in (self.exact, self.padded):
            if runner is not None:
                runner.close()
