"""The shapes and types of a net's blobs, traced from its declared inputs as its operators are recorded."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import NetBuilderError, ShapeError
from netbuilder.graph.sizes import is_free
from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef, Role
from netbuilder.proto.values import arguments_of

DECLARATION = "Input"

# A trace has some value at hand for each free size. An operator that refuses these, as a table of positions refuses a
# long text or a pooling a small image, may take others. So it is wrong only if it refuses all these kinds of value.
_VALUES_AT_HAND = (
    (11, 13, 17, 19, 23, 29, 31, 37),
    (3, 5, 7, 11, 13, 17, 19, 23),
    (6720, 13440, 20160, 26880, 33600, 40320, 47040, 53760),
    (3, 2, 5, 7, 11, 13, 17, 19),
)


class Shapes:
    """Follows the forward operators of a net.

    Args:
        outside: Gives the tensor of a blob that the net reads and does not write, such as a parameter, or None.
    """

    def __init__(self, proto: NetDef, outside: Callable[[str], g.Tensor | None]) -> None:
        self._proto, self._outside = proto, outside
        self._trace: _Trace | None = None
        self._revision = -1

    def tensor_of(self, name: str) -> g.Tensor | None:
        """A placeholder like the blob's last value, if that is known."""
        return self._current().find(name)

    def first_outputs(self) -> list[g.Tensor | None]:
        """For each operator, what it wrote first, even if a later one overwrites that."""
        return self._current().first_outputs

    @contextlib.contextmanager
    def checking(self, op: OperatorDef) -> Iterator[None]:
        """Around appending `op` to the net. Raises first if its inputs, as far as they are known, do not fit it."""
        if _is_untraced(op) and self._revision != self._proto.revision:  # Nothing may ever ask for the trace again.
            yield
            return
        trace = self._current()
        if op.type == DECLARATION:
            trace = self._traced([*self._proto.op, op])
        else:
            try:
                trace.add(op)
            except NetBuilderError:
                trace = self._traced([*self._proto.op, op])
        yield
        self._trace, self._revision = trace, self._proto.revision

    def _current(self) -> _Trace:
        if self._trace is None or self._revision != self._proto.revision:
            self._trace, self._revision = self._traced(self._proto.op, strict=False), self._proto.revision
        return self._trace

    def _traced(self, operators: Sequence[OperatorDef], strict: bool = True) -> _Trace:
        """At the first values that suit all operators. If none do, it is an error if the last operator is to blame."""
        shapes = (arguments_of(op).get("shape", ()) for op in operators if op.type == DECLARATION)
        names = list(dict.fromkeys(size for shape in shapes for size in shape if not size.isdecimal()))
        attempts = []
        for values in _VALUES_AT_HAND if names else _VALUES_AT_HAND[:1]:
            at_hand = {name: values[place % len(values)] + place // len(values) for place, name in enumerate(names)}
            trace, faults = _Trace(g.FreeSizes(at_hand), self._outside), {}
            for place, op in enumerate(operators):
                try:
                    trace.add(op)
                except NetBuilderError as error:
                    faults[place] = error
                    trace.note(op, {})
            if not faults:
                return trace
            attempts.append((faults, trace))
        faults, trace = min(attempts, key=lambda attempt: (len(attempt[0]), -min(attempt[0])))
        if strict and len(operators) - 1 in faults:
            raise faults[len(operators) - 1]
        return trace


def _is_untraced(op: OperatorDef) -> bool:
    return op.role != Role.FORWARD or op.is_gradient_op


class _Trace:
    def __init__(self, sizes: g.FreeSizes, outside: Callable[[str], g.Tensor | None]) -> None:
        self._sizes, self._outside = sizes, outside
        self._blobs: dict[str, g.Tensor | None] = {}
        self.first_outputs: list[g.Tensor | None] = []

    def find(self, name: str) -> g.Tensor | None:
        return self._blobs[name] if name in self._blobs else self._outside(name)

    def add(self, op: OperatorDef) -> None:
        """Trace `op`. If that raises, nothing is noted."""
        if _is_untraced(op):
            self.first_outputs.append(None)
        else:
            self.note(op, self._written_by(op))

    def note(self, op: OperatorDef, written: Mapping[str, g.Tensor]) -> None:
        self._blobs.update(dict.fromkeys(op.output))
        self._blobs.update({x: y if y.is_static else g.placeholder(x, y.shape, y.dtype) for x, y in written.items()})
        self.first_outputs.append(self._blobs[op.output[0]] if op.output else None)

    def _written_by(self, op: OperatorDef) -> Mapping[str, g.Tensor]:
        known = self._declared(op) if op.type == DECLARATION else {name: self.find(name) for name in op.input}
        inputs = {name: x for name, x in known.items() if x is not None}
        if len(inputs) < len(known):
            return {}
        self._sizes.pins.clear()
        self._sizes.guards.clear()
        ((instruction, _, written),) = ex.tracing(ex.instructions_of([op]), inputs)
        self._refuse_coincidence(instruction)
        return {} if written is None or self._sizes.pins else written  # A pinned size would show as its value at hand.

    def _declared(self, op: OperatorDef) -> dict[str, g.Tensor | None]:
        arguments = arguments_of(op)
        shape = [int(size) if size.isdecimal() else self._sizes[size] for size in arguments.get("shape", ())]
        return {op.input[0]: g.placeholder(op.input[0], shape, arguments.get("dtype", "float32"))}

    def _refuse_coincidence(self, instruction: ex.Instruction) -> None:
        """An operator must not pass just because a free size happens to equal a fixed one."""
        for guard in (self._sizes.expressions[serial] for serial in self._sizes.guards):
            if guard.function is operator.eq and guard.value:
                size, other = guard.arguments
                if not is_free(other) and other > 1:
                    raise ShapeError(f"{instruction}: it needs the free size {size} to be {other}. Declare it so.")
