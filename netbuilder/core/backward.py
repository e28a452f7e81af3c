"""The backward pass of a list of operators, with Caffe2's names for the gradient blobs."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from netbuilder.core import gradient_rules as rules
from netbuilder.core.blob import BlobReference, GradientSlice, as_list
from netbuilder.core.dag import Value, versioned
from netbuilder.core.gradient_rules import Gradient, backward_operator
from netbuilder.core.operators import user_location
from netbuilder.errors import ArgumentError
from netbuilder.graph import NoGradientError
from netbuilder.ops import derived, registry
from netbuilder.proto.caffe2_pb2 import OperatorDef, Role
from netbuilder.proto.values import make_argument

GradientMap = dict[BlobReference, BlobReference | GradientSlice]

_FOREVER: Value = ("", -1)


class IR:
    """A list of operators with a version for each write, ready to be differentiated."""

    AUTOGEN_GRAD_SUFFIX = derived.SEED_SUFFIX
    IS_AUTO_GEN_SUM_OPS_TAG = "is_auto_gen_sum_ops"
    ONLY_KEEP_IS_AUTO_GEN_SUM_OPS_TAG = "only_keep_is_auto_gen_sum_ops_tag"

    def __init__(self, operators: Iterable[OperatorDef]) -> None:
        self.operators = list(operators)
        self.final: dict[str, int] = {}
        self.ssa = versioned(self.operators, self.final)
        self.first_reader: dict[Value, int] = {}
        last_reader: dict[Value, int] = {}
        for index, (reads, _) in enumerate(self.ssa):
            for value in reads:
                self.first_reader.setdefault(value, index)
                last_reader[value] = index
        for index, (op, (reads, writes)) in enumerate(zip(self.operators, self.ssa, strict=True)):
            if op.type == "StopGradient" and reads and writes and writes[0] not in last_reader:  # noqa: SIM102
                if last_reader[reads[0]] > index:
                    raise ArgumentError(
                        f"The output {writes[0][0]!r} of StopGradient ({op.location}) is never read, so it stops "
                        f"nothing. Read that blob, or write net.StopGradient({reads[0][0]!r}, {reads[0][0]!r})."
                    )

    def GetBackwardPass(
        self, ys: Any, wrt: Iterable[Any] | None = None, distinct: Iterable[Any] = ()
    ) -> tuple[list[OperatorDef], GradientMap]:
        """The gradient operators, and each blob's gradient. See `Net.AddGradientOperators`."""
        sweep = _Sweep(self, None if wrt is None else self._depending_on({str(blob) for blob in wrt}))
        for loss, seed in ys.items() if isinstance(ys, Mapping) else dict.fromkeys(as_list(ys)).items():
            sweep.seed(str(loss), rules.plain(seed))
        for index in reversed(range(len(self.operators))):
            sweep.visit(index)
        sweep.separate([str(blob) for blob in distinct])
        return sweep.made, {BlobReference(name): _referenced(gradient) for name, gradient in sweep.gradients.items()}

    def _depending_on(self, names: Collection[str]) -> set[Value]:
        found: set[Value] = set()
        for reads, writes in self.ssa:
            found.update(value for value in reads if value[0] in names)
            if not found.isdisjoint(reads):
                found.update(writes)
        return found


def _referenced(gradient: str | GradientSlice) -> BlobReference | GradientSlice:
    return (
        GradientSlice(*map(BlobReference, gradient)) if isinstance(gradient, GradientSlice) else BlobReference(gradient)
    )


def _blob(gradient: str | GradientSlice) -> str:
    """The blob that holds a gradient's numbers."""
    return gradient.values if isinstance(gradient, GradientSlice) else gradient


class _Sweep:
    """One walk from the last operator to the first.

    Names are reused (`x_grad` serves every version of x) and shared (Sum hands one blob to all its inputs), so
    `holders` says who still needs each gradient blob, and a blob that is needed is never written.
    """

    def __init__(self, ir: IR, wanted: set[Value] | None) -> None:
        self.ir, self.wanted = ir, wanted
        self.made: list[OperatorDef] = []
        self.gradients: dict[str, str | GradientSlice] = {}
        self.parts: dict[Value, list[str | GradientSlice]] = defaultdict(list)
        self.owned: dict[Value, str] = {}
        self.holders: dict[str, set[Value]] = defaultdict(set)
        self.twins: Counter[tuple[Any, ...]] = Counter()
        self.updated: set[str] = set()
        backward = {name for op in ir.operators if op.role is Role.BACKWARD or op.is_gradient_op for name in op.output}
        for op in ir.operators:
            for name in op.output:
                if name not in backward:
                    self.holders[name].add(_FOREVER)

    def seed(self, loss: str, gradient: Gradient) -> None:
        value = (loss, self.ir.final.get(loss, 0))
        if gradient is None:
            gradient = self.owned[value] = loss + derived.SEED_SUFFIX
            fill = backward_operator(None, "ConstantFill", [loss], [gradient])
            fill.arg.append(make_argument("value", 1.0))
            fill.location, fill.vetted = user_location(), 1
            self.made.append(fill)
        self._add(value, gradient)
        self.gradients[loss] = gradient

    def visit(self, index: int) -> None:
        op, (reads, writes) = self.ir.operators[index], self.ir.ssa[index]
        signature = (op.type, tuple(op.input), tuple(op.output))
        schema = registry.find(op.type)
        seeded = [value in self.parts and not (schema and place in schema.state) for place, value in enumerate(writes)]
        if any(seeded) or op.type == "ZeroGradient":
            if op.role in (Role.UPDATE, Role.GRADIENT_EDIT):
                self.updated.update(value[0] for value in itertools.compress(writes, seeded))
            else:
                self._differentiate(index, seeded, self.twins[signature])
        elif (
            op.type in rules.CUSTOM_RULES and op.output == op.input and not self.gradients.keys().isdisjoint(op.output)
        ):
            raise NoGradientError(f"{op.type} writes one version of {op.output}, but another has the gradient.")
        self.twins[signature] += 1
        for value in dict.fromkeys(reads):
            if self.ir.first_reader[value] == index and value in self.parts:
                self._settle(value, op)

    def _differentiate(self, index: int, seeded: Sequence[bool], later_twins: int) -> None:
        op, (reads, writes) = self.ir.operators[index], self.ir.ssa[index]
        if self.wanted is not None and self.wanted.isdisjoint(reads):
            return
        wanted = [p for p in rules.differentiable_inputs(op) if self.wanted is None or reads[p] in self.wanted]
        seeds = [
            self._take(value, op, bool(wanted)) if has else None for value, has in zip(writes, seeded, strict=True)
        ]
        if wanted:
            overwritten = [place for place, (name, version) in enumerate(reads) if self.ir.final[name] != version]
            made, gradients = rules.gradient_of(op, seeds, rules.Situation(wanted, overwritten, later_twins))
            if op.type in rules.CUSTOM_RULES:
                self._check_versions(index, made)
            self._file(made, reads, gradients)
            self.made += made
        for value in reads:
            if value[0] in op.output and value not in self.parts:
                self.gradients.pop(value[0], None)

    def _check_versions(self, index: int, made: Sequence[OperatorDef]) -> None:
        """A registered rule reads blobs by name, so it cannot see an earlier version, as a derived one can."""
        reads, writes = self.ir.ssa[index]
        versions = dict(reads + writes)
        for op in made:
            for name in op.input:
                if name in versions and versions[name] != self.ir.final[name]:
                    raise NoGradientError(
                        f"{op.type} needs version {versions[name]} of {name!r}, which a later operator overwrites. "
                        "Give that operator another output name."
                    )

    def _take(self, value: Value, producer: OperatorDef, densify: bool) -> str | GradientSlice:
        """The whole gradient of a value, for the operator that wrote it."""
        total = self.parts.pop(value)[0]
        if densify and isinstance(total, GradientSlice):
            total = self.gradients[value[0]] = self._densify(value, total, producer)
        # Under any other name the gradient map still points to the blob, so it stays held.
        if total == value[0] + "_grad":
            self.holders[_blob(total)].discard(value)
        return total

    def _file(self, made: Sequence[OperatorDef], reads: Sequence[Value], gradients: Sequence[Gradient]) -> None:
        """Note the gradients of an operator's inputs, after moving them out of blobs that are taken."""
        writers: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for number, op in enumerate(made):
            for place, name in enumerate(op.output):
                writers[name].append((number, place))
        remaining = Counter(_blob(gradient) for gradient in gradients if gradient is not None)
        for value, gradient in zip(reads, gradients, strict=True):
            if gradient is None:
                continue
            name = _blob(gradient)
            if writers.get(name):
                remaining[name] -= 1
                spots = [writers[name].pop(0)] if remaining[name] and len(writers[name]) > 1 else writers.pop(name)
                is_sparse = isinstance(gradient, GradientSlice)
                free = self._free_name(name, value, second=value in self.owned and not is_sparse)
                for number, place in spots:
                    made[number].output[place] = free
                for op in made[spots[0][0] + 1 :]:
                    op.input[:] = [free if each == name else each for each in op.input]
                gradient = GradientSlice(gradient.indices, free) if isinstance(gradient, GradientSlice) else free
                if not is_sparse:
                    self.owned.setdefault(value, free)
            self._add(value, gradient)

    def _add(self, value: Value, gradient: str | GradientSlice) -> None:
        self.parts[value].append(gradient)
        self.holders[_blob(gradient)].add(value)

    def _free_name(self, name: str, value: Value, second: bool = False) -> str:
        if not (second or self.holders[name]):
            return name
        start = len(self.parts[value]) - 1 if len(self.parts.get(value, ())) > 16 else 0
        return next(free for k in itertools.count(start) if not self.holders[free := f"_{name}_autosplit_{k}"])

    def _densify(self, value: Value, part: GradientSlice, like: OperatorDef) -> str:
        name = self._free_name(value[0] + "_grad", value)
        self.holders[name].add(value)
        self.made.append(backward_operator(like, "DensifyGradientSlice", [*part, value[0]], [name]))
        return name

    def _settle(self, value: Value, like: OperatorDef) -> None:
        """Add up the parts of a gradient, now that no reader of the value is left."""
        name, parts = value[0], self.parts[value]
        if name in self.updated:
            raise NoGradientError(f"The loss reads {name!r} before and after its update. Use skip= to leave one out.")
        total: str | GradientSlice = parts[0]
        sparse = [part for part in parts if isinstance(part, GradientSlice)]
        if len(sparse) == len(parts) > 1:
            total = GradientSlice(name + "_grad_indices_concat", self._free_name(name + "_grad_values_concat", value))
            inputs = [part.indices for part in sparse] + [part.values for part in sparse]
            self.made.append(backward_operator(like, "ConcatGradientSlices", inputs, total))
        elif len(parts) > 1:
            terms = [self._densify(value, part, like) if isinstance(part, GradientSlice) else part for part in parts]
            total = self.owned.get(value) or self._free_name(name + "_grad", value)
            terms.sort(key=lambda term: (term != total, self.holders[term] != {value}))
            self.made.append(self._sum(like, terms, total))
            for term in terms:
                self.holders[term].discard(value)
        self.parts[value] = []
        self._add(value, total)
        self.gradients[name] = total

    @staticmethod
    def _sum(like: OperatorDef, terms: Sequence[str], total: str) -> OperatorDef:
        op = backward_operator(like, "Sum", terms, [total])
        if op.HasField("device_option"):
            tags = op.device_option.extra_info
            if f"{IR.ONLY_KEEP_IS_AUTO_GEN_SUM_OPS_TAG}:1" in tags:
                tags.clear()
            tags.append(f"{IR.IS_AUTO_GEN_SUM_OPS_TAG}:1")
        return op

    def separate(self, names: Sequence[str]) -> None:
        """Give each of these blobs a gradient blob that no other shares, since an update may overwrite it."""
        users = Counter(_blob(self.gradients[name]) for name in dict.fromkeys(names) if name in self.gradients)
        for name in dict.fromkeys(names):
            shared = self.gradients.get(name)
            if shared is None or users[_blob(shared)] == 1:
                continue
            is_sparse = isinstance(shared, GradientSlice)
            own = self._free_name(name + ("_grad_values" if is_sparse else "_grad"), _FOREVER)
            self.holders[own].add(_FOREVER)
            self.made.append(backward_operator(None, "Copy", [_blob(shared)], [own]))
            self.gradients[name] = GradientSlice(shared.indices, own) if isinstance(shared, GradientSlice) else own
