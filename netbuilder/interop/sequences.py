"""Writes ONNX's sequences of known length as the tensors in them, since a blob is always one tensor."""

from __future__ import annotations

import numpy as np

from netbuilder.interop.source import Node, Source

OPERATORS = (
    "ConcatFromSequence",
    "SequenceAt",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceInsert",
    "SequenceLength",
)


def unroll_sequences(source: Source) -> None:
    """What cannot be unrolled stays, under a kind that says why, and is then refused with all else."""
    unroller = _Unroller(source)
    source.nodes = [each for node in source.nodes for each in unroller.rewritten(node)]
    if any(name in unroller.lists or name in unroller.splits for name in source.outputs):
        source.nodes.append(Node("a sequence as an output", [], []))


class _Unroller:
    def __init__(self, source: Source) -> None:
        self.constants = dict(source.weights)
        self.lists: dict[str, list[str]] = {}
        self.splits: dict[str, Node] = {}
        """How many pieces a split has may depend on a shape, so they are made only as they are taken."""

    def rewritten(self, node: Node) -> list[Node]:
        if node.kind == "Constant" and node.outputs and isinstance(node.attributes.get("value"), np.ndarray):
            self.constants[node.outputs[0]] = node.attributes["value"]
        if node.kind not in (*OPERATORS, "SplitToSequence"):
            return [node]
        try:
            return self._unrolled(node)
        except (LookupError, TypeError, ValueError):
            return [Node(f"{node.kind} with a length or a position that is not known", [], [])]

    def _position(self, node: Node, place: int, usual: int) -> int:
        return int(self.constants[node.inputs[place]].item()) if node.inputs[place:] else usual

    def _unrolled(self, node: Node) -> list[Node]:
        kind, (result,) = node.kind, node.outputs
        if kind == "SplitToSequence":
            self.splits[result] = node
            return []
        if kind in ("SequenceConstruct", "SequenceEmpty"):
            self.lists[result] = node.inputs
            return []
        if kind == "SequenceAt" and (split := self.splits.get(node.inputs[0])):
            return [
                Node(split.kind, split.inputs, [result], {**split.attributes, "position": self._position(node, 1, 0)})
            ]
        pieces = self._pieces(node.inputs[0])
        items = list(self.lists[node.inputs[0]])
        if kind == "SequenceAt":
            return [Node("Identity", [items[self._position(node, 1, 0)]], [result])]
        if kind == "SequenceLength":
            return pieces + self.rewritten(Node("Constant", [], [result], {"value": np.array(len(items), np.int64)}))
        if kind == "ConcatFromSequence":
            axis = node.attributes["axis"]
            if node.attributes.get("new_axis"):
                pieces += [Node("Unsqueeze", [x], [f"{result}/{i}"], {"axes": [axis]}) for i, x in enumerate(items)]
                items = [f"{result}/{i}" for i in range(len(items))]
            return [*pieces, Node("Concat", items, [result], {"axis": axis})]
        if kind == "SequenceInsert":
            items.insert(self._position(node, 2, len(items)), node.inputs[1])
        else:
            del items[self._position(node, 1, -1)]
        self.lists[result] = items
        return pieces

    def _pieces(self, name: str) -> list[Node]:
        """Turn a split into a list, if it states the size of each piece."""
        if name in self.lists:
            return []
        split = self.splits.pop(name)
        self.lists[name] = [f"{name}/{place}" for place in range(len(self.constants[split.inputs[1]]))]
        return [Node("Split", split.inputs, self.lists[name], {"axis": split.attributes.get("axis", 0)})]
