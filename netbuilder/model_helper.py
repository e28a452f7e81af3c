"""`ModelHelper`: a net, the net that initializes its parameters, and what is known about those parameters."""

from __future__ import annotations

import collections
import copy
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder import core, ops, scope
from netbuilder.core.blob import full_names
from netbuilder.errors import ModelError
from netbuilder.graph.sources import element_type
from netbuilder.modeling import net_parts
from netbuilder.modeling.backward import Gradient, record_gradients
from netbuilder.modeling.initializers import ExternalInitializer, Initializer
from netbuilder.modeling.net_parts import ExtractPredictorNet
from netbuilder.modeling.notebook import model_html
from netbuilder.modeling.parameter_info import ParameterInfo, ParameterTags
from netbuilder.modeling.parameter_sharing import as_prefix, parameter_sharing_context
from netbuilder.modeling.summary import PARAMETERS_ATTRIBUTE, layer_table, parameter_table
from netbuilder.modifier_context import note_tags, open_contexts
from netbuilder.optimizer_context import DEFAULT_OPTIM

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from netbuilder.optimizer import Optimizer
    from netbuilder.proto.caffe2_pb2 import NetDef

__all__ = ["DEFAULT_OPTIM", "ExtractPredictorNet", "ModelHelper"]

Tags = str | Iterable[str] | None

_HAVE_PARAMETERS = {
    "Conv",
    "ConvTranspose",
    "ElementwiseLinear",
    "FC",
    "GroupNorm",
    "InstanceNorm",
    "PRelu",
    "SpatialBN",
}


class ModelHelper:
    """A model. `brew` helpers add layers to it, and `model.AnyOperator(...)` records an operator in `model.net`.

    Args:
        init_params: Whether helpers record fills in `param_init_net`. A test net that reads the parameters of a
            training net says False.
        allow_not_known_ops: If False, `model.FC(...)` and other operators with parameters must come from `brew`.
        skip_sparse_optim: Leave parameters with sparse gradients to updates of your own.
        param_model: A model whose parameters and `param_init_net` this one shares.
        arg_scope: Default arguments for all helpers, such as `{"order": "NHWC"}`.

    Attributes:
        params: The trainable parameters; `weights` and `biases` are those with these tags.
        param_to_grad: Each parameter's gradient, once `AddGradientOperators` has run. `build_*` updates these.
        gradient_hooks: Functions of the model, which are called right after its gradients are recorded.
    """

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,
        skip_sparse_optim: bool = False,
        param_model: ModelHelper | None = None,
        arg_scope: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name or "model"
        self.init_params = init_params
        self.allow_not_known_ops = allow_not_known_ops
        self.skip_sparse_optim = skip_sparse_optim
        self._arg_scope = {"order": "NCHW", "use_cudnn": True, "cudnn_exhaustive_search": False, **(arg_scope or {})}

        self.param_model = param_model
        self.net = core.Net(self.name)
        self.param_init_net: core.Net = param_model.param_init_net if param_model else core.Net(self.name + "_init")
        self.params: list[core.BlobReference] = param_model.params if param_model else []
        self.param_to_grad: dict[core.BlobReference, Gradient] = param_model.param_to_grad if param_model else {}
        self._computed_params: list[core.BlobReference] = param_model._computed_params if param_model else []
        self._parameters_info: dict[str, ParameterInfo] = param_model._parameters_info if param_model else {}
        self.weights: list[core.BlobReference] = []
        self.biases: list[core.BlobReference] = []

        self.grad_map: dict[core.BlobReference, Gradient] = {}
        self.gradient_ops_added = False
        self.gradient_hooks: list[Callable[[ModelHelper], object]] = param_model.gradient_hooks if param_model else []
        self._losses: list[str] = []
        self._penalties: list[core.BlobReference] = []
        self._updated_by: dict[str, Optimizer] = {}
        self._clips_rate = False
        self._devices: list[int] = []
        # A drawing of the net alone still colours its parameters.
        self.net.add_attribute(PARAMETERS_ATTRIBUTE, (self._parameters_info, self._updated_by))
        self._tie_nets()

    def _tie_nets(self) -> None:
        self.net._init_net, self.param_init_net._parameters = self.param_init_net, self._parameters_info
        if self.param_model is None:
            self.param_init_net._initializes = self.net

    @property
    def arg_scope(self) -> dict[str, Any]:
        """The default arguments of all helpers."""
        return self._arg_scope

    def get_name(self) -> str:
        return self.name

    def Proto(self) -> NetDef:
        return self.net.Proto()

    def InitProto(self) -> NetDef:
        return self.param_init_net.Proto()

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_") or "net" not in vars(self):
            raise AttributeError(op_type)
        ops.lookup(op_type)
        if not self.allow_not_known_ops and op_type in _HAVE_PARAMETERS:
            raise ops.UnknownOperatorError(
                f"Operator {op_type} is not known to be safe, as the model would not know its parameters. "
                f"Use a brew helper, or model.net.{op_type}."
            )
        return getattr(self.net, op_type)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *ops.operator_names()})

    def input(self, name: str, shape: Sequence[int | str | None], dtype: DTypeLike = "float32") -> core.BlobReference:
        """Declare an input, and return its blob. What is computed from declared inputs knows its shape.

        Args:
            shape: A number for each fixed axis, and a name for each free one. None stands for "batch".
            dtype: The type that the net gets. Data of another type is converted, if no whole number changes by it.

            tokens = model.input("tokens", ["batch", "time"], "int32")
        """
        blob = core.BlobReference(full_names(name)[0])
        if self.net.UsesBlob(blob) or self.net.BlobIsDefined(blob) or self.get_param_info(blob):
            raise ModelError(f"The model has a blob {str(blob)!r} already. Declare an input once, before its use.")
        self._tie_nets()
        element = element_type(np.float32 if dtype is float else dtype)
        return self.net.Input(blob, blob, shape=_declared_shape(name, shape), dtype=element.name)

    def create_param(
        self,
        param_name: str | core.BlobReference,
        shape: Sequence[int],
        initializer: Initializer | ExternalInitializer,
        tags: Tags = None,
    ) -> core.BlobReference:
        """Create a parameter, which the open contexts give its optimizer by its `tags`.

        A string is placed in the current name scope. If the parameter exists already, it is shared.
        """
        if not isinstance(param_name, str | core.BlobReference):
            raise ModelError(f"A parameter's name is a string or a BlobReference, not {param_name!r}.")
        is_full = isinstance(param_name, core.BlobReference)
        name = str(param_name) if is_full else parameter_sharing_context.get_parameter_name(str(param_name))
        sizes = _checked_shape(name, shape)
        if known := self._parameters_info.get(name):
            if known.shape is not None and list(known.shape) != sizes:
                raise ModelError(
                    f"The parameter {name!r} was created at {known.location} with the shape {known.shape}, "
                    f"so it cannot be shared with the shape {sizes}. Give one of the two layers another name."
                )
            note_tags(known.tags)
            return known.blob if known.blob._reader is self.net else self._read_here(copy.copy(known.blob))
        if isinstance(initializer, type) or not hasattr(initializer, "create_param"):
            raise ModelError(f"{name!r} needs an initializer, such as Initializer('XavierFill'), not {initializer!r}.")
        return self._register(initializer.create_param(core.BlobReference(name), self.param_init_net, sizes), tags)

    def AddParameter(self, param: core.BlobReference, tags: Tags = None, shape: Sequence[int] | None = None) -> None:
        """Make a parameter of a blob that you fill yourself. The open contexts apply, as in `create_param`."""
        info = ParameterInfo(None, param, shape=shape)
        if info.name in self._parameters_info:
            self._list(self._parameters_info[info.name].blob, _as_tags(tags))
        else:
            self._register(info, tags)

    def _register(self, info: ParameterInfo, tags: Tags) -> core.BlobReference:
        info.tags, info.location = _as_tags(tags), core.user_location()
        for context in open_contexts():
            context.on_parameter(self, info)
        self._parameters_info[info.name] = info
        self._list(info.blob, info.tags)
        return self._read_here(info.blob)

    def _read_here(self, param: core.BlobReference) -> core.BlobReference:
        param._reader = self.net
        return param

    def _list(self, param: core.BlobReference, tags: Sequence[str]) -> None:
        (self._computed_params if ParameterTags.COMPUTED_PARAM in tags else self.params).append(param)
        if ParameterTags.WEIGHT in tags:
            self.weights.append(param)
        if ParameterTags.BIAS in tags:
            self.biases.append(param)

    def get_param_info(self, param: str | core.BlobReference) -> ParameterInfo | None:
        """The record of a parameter, by its full name; None for any other blob."""
        return self._parameters_info.get(str(param))

    def parameter_infos(self) -> dict[str, ParameterInfo]:
        """A record of each parameter, computed ones included, even of those that were just appended to `params`."""
        shapes = net_parts.filled_shapes(self.param_init_net)
        infos = {}
        for param in [*self.params, *self._computed_params]:
            info = copy.copy(self.get_param_info(param)) or ParameterInfo(None, core.BlobReference(str(param)))
            info.shape = shapes.get(info.name) if info.shape is None else info.shape
            infos[info.name] = info
        return infos

    def GetParams(self, namescope: str | None = None, top_scope: bool = False) -> list[core.BlobReference]:
        """The trainable parameters in a name scope; by default the current one, or with `top_scope` its outermost."""
        prefix = _prefix(namescope)
        return _within(self.params, as_prefix(prefix.split("/")[0]) if top_scope else prefix)

    def GetComputedParams(self, namescope: str | None = None) -> list[core.BlobReference]:
        """The running statistics and other computed parameters in a name scope."""
        return _within(self._computed_params, _prefix(namescope))

    def GetAllParams(self, namescope: str | None = None) -> list[core.BlobReference]:
        """The trainable and the computed parameters in a name scope."""
        return self.GetParams(namescope) + self.GetComputedParams(namescope)

    def _Validate(self) -> list[str]:
        return sorted(name for name, count in collections.Counter(map(str, self.params)).items() if count > 1)

    def Validate(self) -> None:
        """Raise if a parameter is listed twice, and so would be updated twice."""
        if duplicates := self._Validate():
            raise ModelError(f"Duplicate params: {duplicates}. Add each parameter to the model once.")

    def add_penalty(self, blob: core.BlobReference) -> None:
        """Have training minimize this blob together with the loss."""
        if self.gradient_ops_added:
            raise ModelError(f"The gradients are recorded already. Add the penalty {str(blob)!r} before them.")
        self._penalties.append(blob)

    def AddGradientOperators(self, ys: Any, skip: int = 0, **kwargs: Any) -> dict[core.BlobReference, Gradient]:
        """Record the regularizers' penalties and the backward pass, and return each blob's gradient.

        `ys` is a list of losses, or a dict from each to its seed. `Frozen` parameters get no gradient.
        """
        if self.gradient_ops_added:
            raise ModelError("You cannot run AddGradientOperators twice. Pass all losses in one list.")
        self.Validate()
        self.grad_map = record_gradients(self, ys, skip, **kwargs)
        self.gradient_ops_added = True
        self.param_to_grad = self.get_param_to_grad(self.params)
        for param, gradient in self.param_to_grad.items():
            info = self._record_of(param)
            info.grad = info._listed_grad = gradient
        for hook in self.gradient_hooks:
            hook(self)
        return self.grad_map

    def get_param_to_grad(self, params: Iterable[core.BlobReference]) -> dict[core.BlobReference, Gradient]:
        """The gradients of those of `params` that have one."""
        self._require_gradients()
        return {param: self.grad_map[param] for param in params if param in self.grad_map}

    def GetOptimizationParamInfo(self, params: Iterable[core.BlobReference] | None = None) -> list[ParameterInfo]:
        """The live records, with their `grad`, of `params` or else of all in `param_to_grad`, in any name scope."""
        self._require_gradients()
        shapes, found = net_parts.filled_shapes(self.param_init_net), []
        for param in self.param_to_grad if params is None else params:
            if (gradient := self.param_to_grad.get(param) or self.grad_map.get(param)) is None:
                continue
            info = self._record_of(param)
            info.shape = shapes.get(info.name) if info.shape is None else info.shape
            # Models that share a record each have their own gradient, unless the user has put one there.
            if info.grad is info._listed_grad:
                info.grad = info._listed_grad = gradient
            if not (self.skip_sparse_optim and isinstance(info.grad, core.GradientSlice)):
                found.append(info)
        return found

    def _record_of(self, param: str | core.BlobReference) -> ParameterInfo:
        """A parameter that was just appended to `params` gets its record here."""
        if str(param) not in self._parameters_info:
            self._parameters_info[str(param)] = ParameterInfo(None, core.BlobReference(param))
        return self._parameters_info[str(param)]

    def _require_gradients(self) -> None:
        if not self.gradient_ops_added:
            raise ModelError("You need to run AddGradientOperators first: model.AddGradientOperators([loss]).")

    def CreateDB(self, blob_out: str, db: str, db_type: str, **kwargs: Any) -> core.BlobReference:
        """Open a database in `param_init_net`."""
        return self.param_init_net.CreateDB([], blob_out, db=db, db_type=db_type, **kwargs)

    def TensorProtosDBInput(
        self, unused_blob_in: Any, blob_out: Sequence[Any], batch_size: int, db: str, db_type: str, **kwargs: Any
    ) -> Any:
        """Read a batch from a database on each run."""
        reader = self.CreateDB("dbreader_" + db, db, db_type)
        return self.net.TensorProtosDBInput(reader, blob_out, batch_size=batch_size, **kwargs)

    def RunAllOnGPU(self, *args: Any, **kwargs: Any) -> None:
        """`Net.RunAllOnGPU` for both nets."""
        self.param_init_net.RunAllOnGPU(*args, **kwargs)
        self.net.RunAllOnGPU(*args, **kwargs)

    def GetDevices(self) -> list[int]:
        """The devices of a data-parallel model."""
        if not self._devices:
            raise ModelError("This model is on no devices. Call data_parallel_model.Parallelize on it first.")
        return self._devices

    def GetCompleteNet(self) -> core.Net:
        """One net: the operators of `param_init_net`, marked as such, and then those of `net`."""
        return net_parts.join(self.param_init_net, self.net, self.name + "_complete_net")

    def ConstructInitTrainNetfromNet(self, net: core.Net) -> None:
        """Take both nets from one that `GetCompleteNet` made."""
        self.param_init_net, self.net = net_parts.split(net)

    def summary(self, layers: bool = False) -> str:
        """A table of the parameters: shape, tags, optimizer, and the line of the context that chose it.

        With `layers`, a table of the forward operators instead, with the shapes of their outputs where those are known.
        """
        return layer_table(self) if layers else parameter_table(self)

    def _repr_html_(self) -> str:
        return model_html(self)


def _as_tags(tags: Tags) -> tuple[str, ...]:
    listed = tuple(dict.fromkeys([tags] if isinstance(tags, str) else tags or ()))
    if not all(isinstance(tag, str) for tag in listed):
        raise ModelError(f"Tags are strings, such as ParameterTags.WEIGHT, and not {tags!r}.")
    return listed


def _checked_shape(name: str, shape: Any) -> list[int]:
    sizes = list(shape) if isinstance(shape, Iterable) else [shape]
    if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in sizes):
        raise ModelError(f"The shape of {name!r} must be whole numbers that are not negative, but is {shape!r}.")
    return [int(size) for size in sizes]


def _declared_shape(name: str, shape: Any) -> list[str]:
    def is_size(size: Any) -> bool:
        if isinstance(size, str):
            return size.isidentifier()
        return size is None or (isinstance(size, numbers.Integral) and int(size) >= 0)

    if not isinstance(shape, list | tuple) or not all(map(is_size, shape)):
        raise ModelError(
            f"The shape of the input {name!r} is a list with a whole number for each fixed axis, and a word or None "
            f'for each free one, as in ["batch", "time", 64]. It is not {shape!r}.'
        )
    return ["batch" if size is None else str(size) for size in shape]


def _prefix(namescope: str | None) -> str:
    return scope.CurrentNameScope() if namescope is None else as_prefix(namescope)


def _within(params: Iterable[core.BlobReference], prefix: str) -> list[core.BlobReference]:
    return [param for param in params if str(param).startswith(prefix)]
