"""Runs an instruction in Python, between two compiled segments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.execution import reporting
from netbuilder.execution.expansion import Context, Mode
from netbuilder.execution.instructions import HIDDEN, Instruction
from netbuilder.execution.nested import NestedNet, PullBack
from netbuilder.ops import registry
from netbuilder.ops.derived import Derivation

if TYPE_CHECKING:
    from netbuilder.execution.runner import Runner


class HostInstruction(Context):
    """A host instruction of one runner, and the `OpContext` that its body sees."""

    def __init__(self, instruction: Instruction, runner: Runner) -> None:
        super().__init__(instruction, Mode(runner.training))
        self.runner, self.blobs = runner, runner.store
        self.state: dict[str, Any] = {}
        self._nested: dict[int, tuple[Any, NestedNet]] = {}
        self._runs = 0
        self._remembers = (
            instruction.remembers and bool(instruction.nested) and runner.training and instruction.derivation is None
        )
        # What a user's own function raises is theirs to catch, so it passes unchanged.
        is_ours = instruction.schema is registry.find(instruction.schema.name) and instruction.schema.reaches != "code"
        self._faults = reporting.BODY_FAULTS if is_ours else ()

    @property
    def folder(self) -> str:
        return self.blobs.folder

    @property
    def key(self) -> g.Tensor:
        self.mode = self.runner.mode()
        return g.constant(g.evaluate([super().key], self.blobs.memory)[0])

    @property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(int(self.value(self.key)) % 2**64)

    def execute(self) -> None:
        instruction, store, self._runs = self.instruction, self.blobs, 0
        if self._remembers:
            store[self._record] = []
        inputs = [self._read(name) for name in instruction.inputs]
        try:
            results = (
                self.forward(inputs)
                if instruction.derivation is None
                else self._backward(instruction.derivation, inputs)
            )
        except self._faults as error:
            reporting.raise_for_body(error, instruction, inputs)
        written = self.written(results)
        # A result may be a view of a blob that an earlier result is about to overwrite.
        values = [x.copy() if isinstance(x, np.ndarray) and len(written) > 1 else x for x in written.values()]
        for name, value in zip(written, values, strict=True):
            store[name] = np.asarray(value) if isinstance(value, int | float) else value

    def _read(self, name: str) -> Any:
        value = self.blobs.get(name)
        if value is None:
            raise reporting.missing_input(self.instruction, name, self.blobs)
        if isinstance(value, np.ndarray):
            value = value.view()
            value.flags.writeable = False
        return value

    def _backward(self, derivation: Derivation, given: Sequence[Any]) -> list[Any]:
        inputs, outputs = given[: derivation.inputs], given[derivation.inputs : derivation.inputs + derivation.outputs]
        seeds = dict(zip(derivation.seeded, given[derivation.inputs + derivation.outputs :], strict=True))
        filled = [seeds[place] if place in seeds else np.zeros_like(output) for place, output in enumerate(outputs)]
        if self.instruction.schema.gradient is None:
            raise g.NoGradientError("it has no gradient")
        gradients, results = self.call(self.instruction.schema.gradient, inputs, outputs, filled), []
        for place in derivation.wanted:
            like = np.asarray(inputs[place])
            gradient = np.zeros_like(like) if gradients[place] is None else np.asarray(gradients[place])
            if place not in derivation.sparse and gradient.shape != like.shape and like.dtype.kind == "f":
                raise ShapeError(
                    f"{self.instruction}: {self.inputs[place]!r} is {like.shape}, its gradient {gradient.shape}."
                )
            results.append(gradient.astype(like.dtype, copy=False) if like.dtype.kind == "f" else gradient)
        return results

    @property
    def _record(self) -> str:
        """The hidden blob that takes the nested runs of a forward instruction to its gradient instruction."""
        return f"{HIDDEN}runs {self.instruction.stream}"

    @property
    def pullbacks(self) -> list[PullBack]:
        if self.instruction.stream is None or self._record not in self.blobs:
            raise ArgumentError("it needs the nested runs of its forward operator. Run both in one net")
        return self.blobs[self._record]

    def run(self, net: Any, blobs: Mapping[str, Any]) -> dict[str, Any]:
        if id(net) not in self._nested:
            if id(net) not in self.instruction.nested:
                self._nested = {key: pair for key, pair in self._nested.items() if key in self.instruction.nested}
            self._nested[id(net)] = net, NestedNet(self.instructions_of(net), self.runner, self._remembers)
        self._runs += 1
        after, pull_back = self._nested[id(net)][1].run(blobs, int(self.value(self.key)), self._runs)
        if pull_back is not None:
            self.pullbacks.append(pull_back)
        return after
