"""`Net`: a list of operators that is recorded by calling them as methods."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from netbuilder import ops, scope
from netbuilder.core import cloning, dag
from netbuilder.core.backward import IR, GradientMap
from netbuilder.core.blob import BlobReference, GradientSlice, ScopedBlobReference, ScopedName, as_list
from netbuilder.core.constants import constant_fill
from netbuilder.core.derivatives import move_gradients_forward
from netbuilder.core.gradient_rules import GradientOfGradientError
from netbuilder.core.index import BlobIndex
from netbuilder.core.naming import UniqueNames
from netbuilder.core.operators import CreateOperator
from netbuilder.core.shapes import DECLARATION, Shapes
from netbuilder.errors import ArgumentError, MissingBlobError, UsageError, did_you_mean
from netbuilder.graph import Tensor, placeholder
from netbuilder.ops.python import register_functions
from netbuilder.proto.caffe2_pb2 import CUDA, DeviceOption, NetDef, OperatorDef
from netbuilder.proto.devices import require_cpu
from netbuilder.proto.values import arguments_of, make_argument

if TYPE_CHECKING:
    import networkx as nx

_prefix: ContextVar[str] = ContextVar("net name prefix", default="")
_UNCHECKED = contextlib.nullcontext()


def net_name_prefix(prefix: str) -> contextlib.AbstractContextManager[None]:
    """Name the nets that are made inside `prefix/name`."""
    return scope.holding(_prefix, prefix)


def _prefixed(name: str) -> str:
    return "/".join(part for part in (_prefix.get(), name) if part)


class Net:
    """A net. `net.FC([x, w, b], "y", axis=1)` records an operator, and returns references to its outputs.

    `Net(proto)` starts from a copy of a `NetDef`, or with `inplace` from the very object. Names are made unique.
    """

    _net_names_used = UniqueNames()

    _shapes: Shapes | None = None
    # A model ties its two nets together, so that the one knows the parameters that the other fills.
    _init_net: Net | None = None
    _initializes: Net | None = None
    _parameters: Mapping[str, Any] = {}

    def __init__(self, name_or_proto: str | NetDef, inplace: bool = False) -> None:
        if isinstance(name_or_proto, str):
            self._net = NetDef(name=name_or_proto)
        elif type(name_or_proto).__name__ == "NetDef":
            self._net = name_or_proto if inplace else NetDef()
            self._net.CopyFrom(name_or_proto)
        else:
            raise UsageError(f"A Net is made from a name or a NetDef, not {type(name_or_proto).__name__}.")
        self._net.name = self._net_names_used.claim(_prefixed(self._net.name))
        self._index = BlobIndex(self._net)
        self._counters: dict[Any, int] = defaultdict(int)
        self._reserved: set[str] = set()
        self._attributes: dict[str, list[Any]] = defaultdict(list)
        self._graph: tuple[int, Any] = (-1, None)

    @functools.cached_property
    def _generations(self) -> dict[str, int]:
        """How often each name was given to a value that is not computed from its old one."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_graph": (-1, None), "_shapes": None}

    def __str__(self) -> str:
        return self.Name()

    def Name(self) -> str:
        return self._net.name

    def Proto(self) -> NetDef:
        """The live definition. Edits to it change this net."""
        return self._net

    @property
    def graph(self) -> nx.DiGraph:
        """The net as a networkx DAG, derived again after each edit.

        Nodes are indices into `Proto().op`, with the attributes `op`, `type`, `reads` and `writes`. An edge leads
        from the writer of a value to a reader, and its `blobs` lists the (name, version) pairs that pass along it.
        """
        if self._graph[0] != self._net.revision:
            self._graph = (self._net.revision, dag.build_graph(self._net.op))
        return self._graph[1]

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        ops.lookup(op_type)
        return functools.partial(self._CreateAndAddToSelf, op_type)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *ops.operator_names()})

    def _CreateAndAddToSelf(self, op_type: str, inputs: Any, outputs: Any = None, **kwargs: Any) -> Any:
        reads = as_list(inputs)
        if outputs is None:
            count = ops.lookup(op_type).output_count(len(reads), kwargs)
            outputs = self.NextName(op_type) if count == 1 else count
        if isinstance(outputs, int):
            outputs = [self.NextName(op_type, place) for place in range(outputs)]
        op = CreateOperator(op_type, reads, outputs, **kwargs)
        if op_type == DECLARATION:
            self._followed()
        reads, writes, generations = list(op.input), list(op.output), self._generations
        with self._shapes.checking(op) if self._shapes else _UNCHECKED:
            self._index.add_inputs(reads)
            for name in writes:
                if name not in reads and self._index.defines(name):
                    generations[name] = generations.get(name, 0) + 1
            self._index.take_operators([op])
        written = [BlobReference(name, self) for name in writes]
        for blob in written:
            blob._generation = generations.get(blob._name, 0)
        return written[0] if len(written) == 1 else tuple(written) or None

    def _followed(self) -> Shapes:
        """From the first call on, each new operator is traced as it is recorded."""
        self._shapes = self._shapes or Shapes(self._net, self._outside)
        return self._shapes

    def _tensor_of(self, blob: Any) -> Tensor | None:
        """A tensor of the blob's shape and type, if those are known."""
        return self._followed().tensor_of(str(blob))

    def _outside(self, name: str) -> Tensor | None:
        if self._init_net is not None and (x := self._init_net._tensor_of(name)) is not None:
            return placeholder(name, x.shape, x.dtype)
        shape = getattr(self._parameters.get(name), "shape", None)
        return None if shape is None else placeholder(name, shape)

    def Python(
        self,
        f: Any,
        grad_f: Any = None,
        python_func_type: Any = None,
        pass_workspace: bool = False,
        grad_output_indices: Sequence[int] | None = None,
        grad_input_indices: Sequence[int] | None = None,
    ) -> Callable[..., Any]:
        """A recorder of operators that call `f(inputs, outputs)` on lists of tensors: `net.Python(f)(x, "y")`.

        `grad_f` gets the inputs, the outputs and the gradients of the outputs in one list, and fills the gradients
        of the inputs. Either may be `(builder, args, kwargs)`, which makes the function once for each created net.
        """
        return functools.partial(
            self._CreateAndAddToSelf,
            "Python",
            token=register_functions(f, grad_f, python_func_type, pass_workspace),
            grad_output_indices=grad_output_indices,
            grad_input_indices=grad_input_indices,
        )

    def Const(self, array: Any, blob_out: Any = None, dtype: Any = None) -> BlobReference:
        """A blob that holds a constant. Floats are float32 unless `dtype` says otherwise."""
        op_type, arguments = constant_fill(array, dtype)
        return self._CreateAndAddToSelf(op_type, [], blob_out or 1, **arguments)

    def LogInfo(self, *msg_or_blobs: Any) -> None:
        """Print messages and blobs each time the net runs."""
        for item in msg_or_blobs:
            self.Print(item if isinstance(item, BlobReference) else self.Const(str(item), self.NextName("log")), [])

    def extend_ops(self, new_ops: Iterable[OperatorDef]) -> None:
        """Append copies of operators."""
        self._index.add_operators(new_ops)

    _ExtendOps = extend_ops

    def insert_op_at_idx(self, op: OperatorDef, op_idx: int) -> None:
        self._net.op.insert(op_idx, op)
        self._index.add_inputs(op.input)

    def reroute_tensor(self, tensor: Any, new_producer: OperatorDef, can_modify: Any = None) -> None:
        """Insert `new_producer` before the first of `can_modify` that reads `tensor`; they read its output instead."""
        readers = [
            index
            for index, op in enumerate(self._net.op)
            if str(tensor) in op.input and (can_modify is None or op in can_modify)
        ]
        for index in readers:
            inputs = self._net.op[index].input
            inputs[:] = [new_producer.output[0] if name == str(tensor) else name for name in inputs]
        self.insert_op_at_idx(new_producer, readers[0] if readers else len(self._net.op))

    def AppendNet(self, net: Net, device_option: DeviceOption | None = None) -> Net:
        """Append copies of another net's operators, and take over its external inputs and outputs."""
        other = copy.copy(net.Proto())
        self._index.add_inputs(other.external_input)
        for op in other.op if device_option is not None else ():
            op.device_option.CopyFrom(device_option)
        self._index.add_operators(other.op)
        if added := [name for name in other.external_output if name not in self._net.external_output]:
            self._net.external_output.extend(added)
        return self

    def AddArgument(self, arg_name: str, arg_value: Any) -> None:
        self._net.arg.append(make_argument(arg_name, arg_value))

    def add_attribute(self, name: str, obj: Any) -> None:
        """Attach any object to the net. A name collects all that are added under it."""
        self._attributes[name].append(obj)

    def get_attributes(self, name: str) -> list[Any]:
        return self._attributes.get(name, [])

    def set_rand_seed(self, seed: int = 100, sequence_seed: bool = True, seed_on_op_def: bool = False) -> None:
        """Give each operator a seed: `seed` plus its index, or one made from its definition, or `seed` for the net."""
        for index, op in enumerate(self._net.op if sequence_seed or seed_on_op_def else ()):
            offset = index if sequence_seed else zlib.crc32(repr((op.type, op.output, arguments_of(op))).encode())
            op.device_option.random_seed = (seed + offset) % 2**32
        if not (sequence_seed or seed_on_op_def):
            self._net.device_option.random_seed = seed

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        """Give the net a GPU's device option, which runs on the CPU. It needs NETBUILDER_GPU_ON_CPU=1."""
        require_cpu(option := DeviceOption(device_type=CUDA, device_id=gpu_id))
        self._net.device_option.MergeFrom(option)

    def RunAllOnMKL(self) -> None:
        """Changes nothing: there is one engine for the CPU."""

    RunAllOnIDEEP = RunAllOnMKL

    def PopulateProtoWithFileName(self) -> None:
        """Name each operator after the file, line and function that recorded it."""
        for op in self._net.op:
            if op.location:
                op.name = f"{op.location}:{op.caller}"

    def NextName(self, prefix: str | None = None, output_id: int | None = None) -> str:
        """A name that this net does not define yet. It is not reserved."""
        if not prefix:
            while self.BlobIsDefined(name := f"{self.Name()}_blob_{self._counters[None]}"):
                self._counters[None] += 1
            self._counters[None] += 1
            return name
        base, suffix = f"{self.Name()}/{prefix}", "" if output_id is None else f":{output_id}"
        name = base + suffix
        while self.BlobIsDefined(ScopedName(name)):
            self._counters[base, suffix] += 1
            name = f"{base}_{self._counters[base, suffix] + 1}{suffix}"
        return name

    def NextBlob(self, prefix: str = "unnamed") -> BlobReference:
        """A new blob: `prefix`, or else `prefix_auto_0` and so on. No later call returns it again."""
        name = prefix = str(prefix)
        while name in self._reserved or self.BlobIsDefined(name):
            name = f"{prefix}_auto_{self._counters[prefix]}"
            self._counters[prefix] += 1
        self._reserved.add(name)
        return BlobReference(name, self)

    def NextScopedBlob(self, prefix: str = "unnamed") -> BlobReference:
        """`NextBlob` in the current name scope."""
        return self.NextBlob(ScopedName(str(prefix)))

    def BlobIsDefined(self, blob: Any) -> bool:
        """Whether the blob is an external input or an operator's output."""
        return self._index.defines(str(blob))

    def is_external_input(self, blob: Any) -> bool:
        return self._index.is_external(str(blob))

    def UsesBlob(self, blob: Any) -> bool:
        """Whether the blob is an input of an operator or of the net."""
        return self.is_external_input(blob) or any(str(blob) in op.input for op in self._net.op)

    def UsedBlobNames(self) -> set[str]:
        names = {name for op in self._net.op for name in itertools.chain(op.input, op.output)}
        return names | {*self._net.external_input, *self._net.external_output}

    def GetBlobRef(self, blob_name: Any) -> BlobReference:
        if not self.BlobIsDefined(blob_name):
            raise MissingBlobError(self._undefined(str(blob_name)))
        return BlobReference(blob_name, self)

    def _undefined(self, name: str) -> str:
        return f"The net {self.Name()!r} does not define the blob {name!r}.{did_you_mean(name, self.UsedBlobNames())}"

    def _CheckLookupTables(self) -> None:
        """Raise if the index of blobs has fallen out of step with the proto."""
        for name in itertools.chain(self._net.external_input, *(op.output for op in self._net.op)):
            self.GetBlobRef(name)

    def AddExternalInput(self, *inputs: Any) -> Any:
        """Declare inputs, by their full names, and return references to them."""
        names = [str(blob) for blob in inputs]
        if not names or len(set(names)) < len(names) or any(map(self.is_external_input, names)):
            raise UsageError(f"Each external input of {self.Name()!r} is declared once, which {names} breaks.")
        for name in names:
            self._index.add_input(name)
        references = [BlobReference(name, self) for name in names]
        return references[0] if len(references) == 1 else references

    AddExternalInputs = AddExternalInput

    def AddExternalOutput(self, *outputs: Any) -> None:
        """Declare outputs, which the net must define."""
        for blob in outputs:
            if not self.BlobIsDefined(blob):
                raise UsageError(self._undefined(str(blob)))
        self._net.external_output.extend(str(blob) for blob in outputs)

    AddExternalOutputs = AddExternalOutput

    def AddScopedExternalInputs(self, *inputs: str) -> list[BlobReference]:
        return as_list(self.AddExternalInput(*map(ScopedBlobReference, inputs)))

    def AddScopedExternalOutputs(self, *outputs: str) -> None:
        self.AddExternalOutput(*map(ScopedBlobReference, outputs))

    @property
    def external_inputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_input]

    @property
    def external_outputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_output]

    def Clone(
        self,
        name: str,
        blob_remap: Mapping[Any, Any] | None = None,
        op_id_mask: Iterable[int] | None = None,
        remap_funcs: cloning.RemapFunctions | None = None,
        keep_schema: bool = True,
        update_external_list: bool = False,
    ) -> Net:
        """A copy, with blobs renamed by `blob_remap`, and only the operators at the indices `op_id_mask`."""
        names = {str(old): str(new) for old, new in (blob_remap or {}).items()}
        proto = cloning.clone(self._net, name, names, op_id_mask, remap_funcs)
        if update_external_list:
            cloning.derive_externals(proto)
        twin = Net(proto, inplace=True)
        twin._attributes.update({key: list(values) for key, values in self._attributes.items()})
        return twin

    def ClonePartial(
        self, name: str, inputs: Any, outputs: Iterable[Any], remap_funcs: cloning.RemapFunctions | None = None
    ) -> tuple[Net, list[BlobReference]]:
        """A copy of the operators between `inputs` and `outputs`, and the new outputs.

        The blobs that it writes get the prefix `name/`. `inputs` is a list, or maps the old names to new ones.
        """
        pairs = (
            inputs.items() if isinstance(inputs, Mapping) else (x if isinstance(x, tuple) else (x, x) for x in inputs)
        )
        names = {str(old): str(new) for old, new in pairs}
        twin = Net(cloning.clone_partial(self._net, name, names, [*map(str, outputs)], remap_funcs), inplace=True)
        return twin, twin.external_outputs

    def AddGradientOperators(
        self, ys: Any, skip: int = 0, *, wrt: Iterable[Any] | None = None, distinct: Iterable[Any] = ()
    ) -> GradientMap:
        """Record the backward pass, and return each blob's gradient: a blob, or a `GradientSlice`.

        Args:
            ys: The losses, each seeded with ones, or a dict from each to the blob that holds its seed.
            skip: How many operators at the start of the net to leave out.
            wrt: Record only what the gradients of these blobs need.
            distinct: Blobs that must not share a gradient blob, as the inputs of a Sum otherwise do.
        """
        for loss in ys if isinstance(ys, Mapping) else as_list(ys):
            if not self.BlobIsDefined(loss):
                raise MissingBlobError(self._undefined(str(loss)))
        wrt, distinct = None if wrt is None else list(wrt), list(distinct)
        try:
            operators, gradients = IR(self._net.op[skip:]).GetBackwardPass(ys, wrt, distinct)
        except GradientOfGradientError:
            move_gradients_forward(self, map(str, ys if isinstance(ys, Mapping) else as_list(ys)))
            operators, gradients = IR(self._net.op[skip:]).GetBackwardPass(ys, wrt, distinct)
        self._index.take_operators(operators)
        for gradient in gradients.values():
            if isinstance(gradient, BlobReference):
                gradient._from_net = self
        return gradients

    def DeduplicateGradientSlices(self, g: GradientSlice, aggregator: str = "sum") -> GradientSlice:
        """A sparse gradient in which each index appears once, with the "sum" or "mean" of its rows."""
        if not isinstance(g, GradientSlice) or aggregator.lower() not in ("sum", "mean"):
            raise ArgumentError(f"Expected a GradientSlice and 'sum' or 'mean', not {g!r} and {aggregator!r}.")
        unique, places = self.Unique([g.indices], 2)
        merge = self.UnsortedSegmentSum if aggregator.lower() == "sum" else self.UnsortedSegmentMean
        return GradientSlice(unique, merge([g.values, places], 1))


def get_net_name(netlike: Net | NetDef | str) -> str:
    return netlike.name if isinstance(netlike, NetDef) else str(netlike)
