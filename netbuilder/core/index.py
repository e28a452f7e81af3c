"""Which blobs a net defines, kept in step with its live proto."""

from __future__ import annotations

from collections.abc import Iterable

from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef


class BlobIndex:
    """A net's own additions update the sets; after any other edit of the proto they are derived again."""

    def __init__(self, proto: NetDef) -> None:
        self._proto = proto
        self._revision = -1
        self._external: set[str] = set()
        self._written: set[str] = set()

    def __reduce__(self) -> tuple[type[BlobIndex], tuple[NetDef]]:
        return BlobIndex, (self._proto,)

    def _refresh(self) -> None:
        if self._revision != self._proto.revision:
            self._external = set(self._proto.external_input)
            self._written = {name for op in self._proto.op for name in op.output}
            self._revision = self._proto.revision

    def is_external(self, name: str) -> bool:
        self._refresh()
        return name in self._external

    def defines(self, name: str) -> bool:
        self._refresh()
        return name in self._written or name in self._external

    def add_inputs(self, names: Iterable[str]) -> None:
        """Make external inputs of those blobs that are not defined."""
        self._refresh()
        for name in names:
            if name not in self._written and name not in self._external:
                self.add_input(name)

    def add_input(self, name: str) -> None:
        self._refresh()
        self._proto.external_input.append(name)
        self._external.add(name)
        self._revision = self._proto.revision

    def add_operators(self, operators: Iterable[OperatorDef]) -> None:
        """Append copies of them."""
        self.take_operators([OperatorDef._copy_of(op, [0]) for op in operators])

    def take_operators(self, operators: list[OperatorDef]) -> None:
        """Append these very operators, which nothing else may hold."""
        self._refresh()
        self._proto.op._take(operators)
        for op in operators:
            self._written.update(op.output)
        self._revision = self._proto.revision
