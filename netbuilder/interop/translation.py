"""Walks an expanded net and writes a draft of it: layers as themselves, blocks as subgraphs, the rest by primitive."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.graph.autodiff import Identity
from netbuilder.graph.blocks import Result
from netbuilder.graph.control import Cond, While
from netbuilder.graph.elementwise import Map
from netbuilder.graph.guards import Check
from netbuilder.graph.recurrence import Scan
from netbuilder.graph.sizes import is_identical
from netbuilder.graph.sources import Constant, Placeholder
from netbuilder.graph.tensor import toposort
from netbuilder.graph.views import Broadcast, Concatenate, Transpose
from netbuilder.interop import primitives
from netbuilder.interop.layers import Layer, Write, native_writer
from netbuilder.interop.onnx_file import OnnxError
from netbuilder.interop.onnx_graph import Draft

Types = Mapping[str, tuple[tuple[int, ...], np.dtype]]


class Expansion:
    """A net in test mode, for inputs of given shapes. Each value that an operator wrote has a tensor of its own."""

    def __init__(self, steps: Sequence[ex.Instruction], arrays: Mapping[str, np.ndarray], inputs: Types) -> None:
        types = {**{name: (array.shape, array.dtype) for name, array in arrays.items()}, **inputs}
        self.blobs = {name: g.placeholder(name, *each) for name, each in types.items()}
        self.given = set(types)
        self.layers: dict[Tensor, tuple[Write, Sequence[Tensor]]] = {}

        def value_of(x: Tensor) -> np.ndarray:
            names = {node.primitive.name for node in toposort([x]) if isinstance(node.primitive, Placeholder)}
            if fed := sorted(names & set(inputs)):
                raise OnnxError(f"a shape depends on the values in {fed[0]!r}, which cannot be exported")
            return g.evaluate([x], arrays)[0]

        for step, read, written in ex.tracing(steps, self.blobs, ex.Mode(training=False, value_of=value_of)):
            if written is None:
                raise OnnxError(f"{step} runs in Python or reads a blob that has no value, so it cannot be exported.")
            for place, name in enumerate(step.outputs):
                if name in written and written[name] is not read.get(name):
                    with g.origin(step):
                        self.blobs[name] = g.identity(written[name])
                    layer = Layer(step.type, step.keywords, [read[x] for x in step.inputs], written[name])
                    if place == 0 and (writer := native_writer(layer)):
                        self.layers[self.blobs[name]] = (writer, layer.inputs)


class Translation:
    def __init__(self, expansion: Expansion, outputs: Sequence[str], axes: Mapping[str, tuple[str, int]]) -> None:
        self.draft = Draft(set(expansion.blobs), axes)
        self.depends_on_sizes = False
        self._layers = expansion.layers
        # The last value of each blob keeps the name, unless an input or a weight has it already.
        self._wanted = {x: name for name, x in expansion.blobs.items() if name not in expansion.given}
        self._wanted = {x: name for x, name in self._wanted.items() if not ex.is_hidden(name)}
        self.names: dict[Tensor, str] = {}
        self.outputs = self._write([expansion.blobs[name] for name in outputs], self.names)

    def _needs(self, node: Tensor) -> Sequence[Tensor]:
        if node in self._layers:
            return self._layers[node][1]
        if isinstance(node.primitive, Identity | Check):
            return node.inputs[:1]
        if isinstance(node.primitive, Map):  # ONNX broadcasts by itself, if one input has the whole shape.
            unbroadcast = [x.inputs[0] if isinstance(x.primitive, Broadcast) else x for x in node.inputs]
            return unbroadcast if any(is_identical(x.shape, node.shape) for x in unbroadcast) else node.inputs
        return node.inputs

    def _write(self, outputs: Sequence[Tensor], names: dict[Tensor, str]) -> list[str]:
        needed, pending = set(outputs), list(outputs)
        while pending:
            fresh = [x for x in self._needs(pending.pop()) if x not in needed]
            needed.update(fresh)
            pending += fresh
        nodes = sorted(needed - names.keys(), key=lambda node: node.serial)
        bundles: dict[Tensor, Mapping[int, str]] = {}
        for node in nodes:
            if isinstance(node.primitive, Result):
                names[node] = bundles[node.inputs[0]][node.primitive.position]
                continue
            inputs = [names[x] for x in self._needs(node)]
            if node.dtype == object:
                read = [x.primitive.position for x in nodes if isinstance(x.primitive, Result) and node in x.inputs]
                bundles[node] = self._block(node, inputs, read)
            else:
                with g.origin(node.origin):
                    names[node] = self._value(node, inputs)
                if node in self._wanted:
                    names[node] = self.draft.keep_name(names[node], self._wanted[node])
        return [names[x] for x in outputs]

    def _value(self, node: Tensor, inputs: Sequence[str]) -> str:
        primitive = node.primitive
        if node in self._layers:
            return self._layers[node][0](self.draft, *inputs)
        if isinstance(primitive, Placeholder):
            return primitive.name
        if isinstance(primitive, Identity | Check):
            return inputs[0]
        self.depends_on_sizes |= not isinstance(primitive, Map | Constant | Transpose | Concatenate)
        return primitives.write(primitive, self.draft, node, *inputs)

    def _graph(self, outputs: Sequence[Tensor], own: Iterable[Tensor], outer: Mapping[Tensor, str]) -> Any:
        """The graph of `outputs`. Its inputs are the parameters `own`; the others are read from outside."""
        d = self.draft
        with d.nested() as nodes:
            inner = {x: d.name("argument") for x in own}
            inputs = [d.describe(name, x) for x, name in inner.items()]
            values = [d.add("Identity", name) for name in self._write(outputs, {**outer, **inner})]
        return d.helper.make_graph(nodes, d.name("body"), inputs, list(map(d.describe, values, outputs)))

    def _block(self, node: Tensor, inputs: Sequence[str], read: Sequence[int]) -> Mapping[int, str]:
        """The names of a branch's or a loop's results, by position."""
        d, p = self.draft, node.primitive
        self.depends_on_sizes = True
        if isinstance(p, Cond):
            outer = dict(zip((*p.then.parameters, *p.otherwise.parameters), inputs[1:], strict=True))
            then, otherwise = (self._graph(body.outputs, [], outer) for body in (p.then, p.otherwise))
            return dict(
                enumerate(d.add_many("If", inputs[:1], len(p.then.outputs), then_branch=then, else_branch=otherwise))
            )
        if not isinstance(p, While | Scan):
            raise OnnxError(f"{node.origin} cannot be exported: ONNX has nothing like {type(p).__name__}.")
        body, outer = p.body, dict(zip(p.body.parameters, inputs, strict=True))
        counter = g.placeholder("turn", (), np.int64)
        if isinstance(p, While):
            graph = self._graph(body.outputs, [counter, *body.parameters[: len(body.outputs)]], outer)
            state = d.add_many("Loop", ["", *inputs[: len(body.outputs)]], len(body.outputs) - 1, body=graph)
            return dict(enumerate([d.constant(False, bool), *state]))
        stepped = [x for x, is_stepped in zip(body.parameters, p.stepped, strict=True) if is_stepped]
        kept = sorted({position for position in read if position >= p.states})
        outputs = [*body.outputs[: p.states], *(body.values[position - p.states] for position in kept)]
        graph = self._graph(outputs, [*body.parameters[: p.states], counter, *stepped], outer)
        sequences = [d.arange(p.length), *(outer[x] for x in stepped)]
        directions = {"scan_input_directions": [int(p.reverse)] * len(sequences)}
        directions |= {"scan_output_directions": [int(p.reverse)] * len(kept)} if kept else {}
        scanned = [*inputs[: p.states], *sequences]
        names = d.add_many("Scan", scanned, len(outputs), body=graph, num_scan_inputs=len(sequences), **directions)
        return dict(zip([*range(p.states), *kept], names, strict=True))
