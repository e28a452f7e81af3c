"""The table of operators, and the decorator that adds one to it.

An operator is one function over tensors. Its signature is its schema, and its gradient is derived::

    @operator("Swish")
    def swish(x: Tensor, *, beta: float = 1.0) -> Tensor:
        return x * g.sigmoid(beta * x)
"""

from __future__ import annotations

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from netbuilder.errors import ArgumentError, NetBuilderError, NetBuilderWarning, did_you_mean
from netbuilder.ops.arguments import Parameter, parameters_of
from netbuilder.ops.counterparts import name_hint
from netbuilder.ops.uses import Use

if TYPE_CHECKING:
    import numpy as np

    from netbuilder.graph import Tensor

__all__ = ["OpContext", "OperatorSchema", "UnknownOperatorError", "lookup", "operator", "operator_names"]

Body = TypeVar("Body", bound=Callable[..., Any])
SparseInputs = Mapping[int, int] | Callable[[int, Mapping[str, Any]], Mapping[int, int]]
Chain = Callable[[Mapping[str, Any]], Sequence[tuple[str, Mapping[str, Any]]]]

# Every operator accepts these, and they change nothing: they chose among Caffe2's implementations.
ENGINE_HINTS = frozenset(
    {
        "algo",
        "cudnn_exhaustive_search",
        "cudnn_state",
        "deterministic",
        "enable_tensor_core",
        "engine",
        "exhaustive_search",
        "float16_compute",
        "force_algo",
        "force_algo_dgrad",
        "force_algo_fwd",
        "force_algo_wgrad",
        "shared_buffer",
        "use_cudnn",
        "ws_nbytes_limit",
    }
)
INDEX_WORDS = ("labels", "indices", "ids", "lengths")


class UnknownOperatorError(NetBuilderError, AttributeError, RuntimeError):
    """No operator of this name is registered."""


class OpContext(Protocol):
    """What a body may ask about the operator that it expands. Declare a keyword-only `op` to receive it."""

    type: str
    """The name under which the operator was recorded."""
    inputs: Sequence[str]
    """The names of the input blobs."""
    outputs: Sequence[str]
    """The names of the output blobs; a variadic body returns `len(op.outputs)` values."""
    training: bool
    """False under `Trainer.predict` and `evaluate`. A recorded `is_test=1` is the body's own business."""
    padded: bool
    """Always False: no input arrives with padding."""
    on_host: bool
    """True if the body was given arrays and not tensors."""

    @property
    def key(self) -> Tensor:
        """The random key of this operator at this step, for `g.uniform` and `g.normal`."""

    @property
    def first_row(self) -> Tensor | int:
        """The place of this batch's first row in the global batch."""

    @property
    def rng(self) -> np.random.Generator:
        """On the host: a generator seeded like `key`."""

    @property
    def folder(self) -> str:
        """On the host: the folder for files that the operator writes."""

    @property
    def state(self) -> dict[str, Any]:
        """On the host: a dict that lasts from one run of this operator to the next."""

    @property
    def blobs(self) -> Any:
        """On the host: all blobs, as a mutable mapping, for the rare operator that picks them by name."""

    def value(self, tensor: Tensor) -> np.ndarray:
        """The array behind an input that decides a shape. Plans are then cached by that value."""

    def expand(
        self,
        net: Any,
        blobs: Mapping[str, Tensor],
        *,
        iteration: Tensor | int = 0,
        certain: bool = True,
        same_draws: bool = False,
    ) -> dict[str, Tensor]:
        """Expand a nested net on `blobs`, and return them together with all that it wrote.

        `iteration` enters the random keys of the nested operators, so that each turn of a loop draws anew.
        With `same_draws`, they draw what they would draw outside this operator.
        A net that is not `certain` to run may not ask for the `value` of a tensor, since that could fail a check.
        """

    def run(self, net: Any, blobs: Mapping[str, Any]) -> dict[str, Any]:
        """On the host: run a nested net on arrays, and return them together with all that it wrote."""

    @property
    def pullbacks(self) -> Sequence[Callable[[Mapping[str, Any]], dict[str, Any]]]:
        """In a host gradient: for each `run` of the forward operator, a map from gradients after it to those before."""


@dataclass(eq=False)
class OperatorSchema:
    """An operator's body and all that is known about it before it runs. See `operator` for the fields."""

    name: str
    body: Callable[..., Any]
    outputs: int | Callable[[int, Mapping[str, Any]], int] = 1
    host: bool = False
    differentiable: bool | Sequence[int] | Callable[[int, Mapping[str, Any]], Iterable[int]] = True
    sparse_gradient: SparseInputs = field(default_factory=dict)
    gradient: Callable[..., Any] | None = None
    state: Sequence[int] = ()
    ragged: Sequence[int] = ()
    ignored: Sequence[str] = ()
    refused: Sequence[str] | Mapping[str, Any] = ()
    to_file: Callable[..., None] | None = None
    indices: Sequence[int] | Callable[[int, Mapping[str, Any]], Iterable[int]] | None = None
    uses: Use | Sequence[Use] | None = None
    bags: Sequence[int] | None = None
    state_is_mean: bool = False
    first_output: Chain | None = None
    reaches: Literal["files", "readers", "code"] | None = None

    @functools.cached_property
    def is_built_in(self) -> bool:
        body = self.body.func if isinstance(self.body, functools.partial) else self.body
        return (getattr(body, "__module__", None) or "").startswith("netbuilder.")

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.body)

    @functools.cached_property
    def arguments(self) -> dict[str, Parameter]:
        """The arguments that the body honours, by their recorded names."""
        return parameters_of(self.body)

    @functools.cached_property
    def input_range(self) -> tuple[int, int | None]:
        """The least and the most inputs; None if there is no most."""
        parameters = self.signature.parameters.values()
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        return sum(p.default is p.empty for p in positional), None if variadic else len(positional)

    @functools.cached_property
    def takes_context(self) -> bool:
        return "op" in self.signature.parameters

    @functools.cached_property
    def takes_any_argument(self) -> bool:
        return any(p.kind is p.VAR_KEYWORD for p in self.signature.parameters.values())

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.body) or ""

    def output_count(self, inputs: int, arguments: Mapping[str, Any]) -> int:
        """How many outputs to name when the user names none."""
        return self.outputs(inputs, arguments) if callable(self.outputs) else self.outputs

    def differentiable_inputs(self, inputs: int, arguments: Mapping[str, Any]) -> list[int]:
        """The places of the inputs that get a gradient."""
        if self.differentiable is False or (self.host and self.gradient is None):
            return []
        if self.differentiable is True:
            return list(range(inputs))
        places = self.differentiable(inputs, arguments) if callable(self.differentiable) else self.differentiable
        return [place for place in places if place < inputs]

    def input_names(self, inputs: int) -> list[str]:
        """What the body calls each of so many inputs."""
        return self._positional[:inputs] + self._positional[-1:] * (inputs - len(self._positional))

    @functools.cached_property
    def _positional(self) -> list[str]:
        return [p.name for p in self.signature.parameters.values() if p.kind < p.KEYWORD_ONLY] or [""]

    def index_inputs(self, inputs: int, arguments: Mapping[str, Any]) -> list[int]:
        """The places of the inputs that hold labels, indices or lengths."""
        if self.indices is None:
            return [place for place, x in enumerate(self.input_names(inputs)) if x.rpartition("_")[2] in INDEX_WORDS]
        places = self.indices(inputs, arguments) if callable(self.indices) else self.indices
        return [place for place in places if place < inputs]

    def use_of(self, place: int) -> Use:
        """What the body does with the input at `place`, unless that holds indices."""
        if self.uses is None:
            is_library = self.is_built_in
            return Use.FLOATS if is_library and not self.host else Use.EXACT
        return self.uses if isinstance(self.uses, Use) else self.uses[min(place, len(self.uses) - 1)]

    def sparse_inputs(self, inputs: int, arguments: Mapping[str, Any]) -> Mapping[int, int]:
        """The places of the inputs that get a sparse gradient, each with the place of its indices."""
        return self.sparse_gradient(inputs, arguments) if callable(self.sparse_gradient) else self.sparse_gradient

    def check_input_count(self, count: int) -> None:
        least, most = self.input_range
        if count < least or (most is not None and count > most):
            expected = f"at least {least}" if most is None else str(least) if least == most else f"{least} to {most}"
            raise ArgumentError(f"The schema of {self.name} has {expected} input(s), but it was given {count}.")

    def warn_of_unknown(self, names: Iterable[str], stacklevel: int = 2) -> None:
        """Warn of each argument that neither netbuilder nor Caffe2 reads."""
        if self.takes_any_argument:
            return
        for name in names:
            if not (name in self.arguments or name in ENGINE_HINTS or name in self.ignored or name in self.refused):
                message = f"{self.name} has no argument {name!r}, so it changes nothing."
                warnings.warn(message + did_you_mean(name, self.arguments), NetBuilderWarning, stacklevel + 1)

    def check_refused(self, name: str, value: Any) -> None:
        if name in self.refused and not (isinstance(self.refused, Mapping) and self.refused[name] == value):
            raise ArgumentError(f"{self.name} does not support {name}={value!r:.60}. Leave the argument out.")

    @functools.cached_property
    def _required(self) -> list[str]:
        return [name for name, parameter in self.arguments.items() if parameter.required]

    def bind(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Check recorded arguments, and convert them to the body's keywords."""
        keywords = {}
        for name, value in arguments.items():
            if name in self.arguments:
                parameter = self.arguments[name]
                keywords[parameter.keyword] = parameter.convert(value, self.name)
            elif name in self.refused:
                self.check_refused(name, value)
            elif self.takes_any_argument and name not in ENGINE_HINTS and name not in self.ignored:
                keywords[name] = value
        for name in self._required:
            if name not in arguments:
                raise ArgumentError(f"{self.name} needs the argument {name!r}.")
        return keywords


_SCHEMAS: dict[str, OperatorSchema] = {}
NAMES = _SCHEMAS.keys()
"""A live view of the registered names."""
DEFERRED: dict[str, str] = {}
"""Operators of the layers above, each with the module that registers it. That is imported when it is first needed."""
NUMBERED: set[str] = set()
"""Operators that older files may name with a number at the end, as in `MyRuleUpdate_1`."""


def operator(
    *names: str,
    outputs: int | Callable[[int, Mapping[str, Any]], int] = 1,
    host: bool = False,
    differentiable: bool | Sequence[int] | Callable[[int, Mapping[str, Any]], Iterable[int]] = True,
    sparse_gradient: SparseInputs | None = None,
    gradient: Callable[..., Any] | None = None,
    state: Sequence[int] = (),
    ragged: Sequence[int] = (),
    ignored: Sequence[str] = (),
    refused: Sequence[str] | Mapping[str, Any] = (),
    to_file: Callable[..., None] | None = None,
    indices: Sequence[int] | Callable[[int, Mapping[str, Any]], Iterable[int]] | None = None,
    uses: Use | Sequence[Use] | None = None,
    bags: Sequence[int] | None = None,
    state_is_mean: bool = False,
    first_output: Chain | None = None,
    reaches: Literal["files", "readers", "code"] | None = None,
) -> Callable[[Body], Body]:
    """Register a function as an operator under each of `names`. The function is returned unchanged.

    Positional parameters are the input blobs: `= None` makes one optional, and `*xs` takes any number. Keyword-only
    parameters are the arguments. They are checked and converted by their annotations (`int`, `float`, `bool`, `str`,
    `Literal[...]`, `Sequence[int]`, `NetDef`, unions of these, or `Any`); `lambda_` is recorded as `lambda`, and
    `**rest` takes all others. A keyword-only `op` receives an `OpContext`. The body returns one value, a tuple or list
    of them, or None; the recorded operator may name fewer outputs. To update a blob in place, return its new value.

    Args:
        outputs: How many outputs to name when the user names none, or a function `(input count, arguments)`.
        host: The body gets NumPy arrays (or whatever the blobs hold), which it must not change, and returns the
            same. It runs in Python between compiled segments. An operator whose nested net holds a host operator
            runs on the host too, and sees `op.on_host`.
        differentiable: False, the places of the inputs that get a gradient (`(0,)` leaves out labels), or a function
            `(input count, arguments)` that returns them.
        sparse_gradient: `{0: 1}` says that input 0 gets a `GradientSlice` whose indices are input 1. The derived
            gradient must be `g.Rows` with one row for each index, in their order. It may be a function too.
        gradient: For a host operator: `gradient(inputs, outputs, output_gradients, **arguments)` returns one array
            or None for each input. It receives `op` if the body does. Tensor bodies use `g.custom_gradient`.
        state: The places of outputs that are running state. No gradient flows through them, and they are not
            written while training is off.
        ragged: The places of inputs that have a row for each id in a batch of bags. `Trainer` takes such ids as a
            table with one row for each bag too.
        ignored: Arguments that change nothing, and pass quietly.
        refused: Arguments that Caffe2 honours and this body does not. In a mapping, the value given passes.
        to_file: If the argument `to_file` is set, `to_file(array, op=...)` is called on the host with the body's one
            result. That waits for the end of the segment, so the operator cuts none.
        indices: The places of the inputs that hold labels, indices or lengths, which `Trainer` feeds as integers. It
            may be a function too. By default, those whose names end in the word labels, indices, ids or lengths.
        uses: What it does with its other inputs, from which `Trainer` knows how to feed them: one `Use`, or one for
            each place, of which the last repeats. Your own operators get integers as they come, and else floats.
        bags: The places of the inputs that its input `lengths` divides into one bag for each row, so that `Trainer`
            can cut them into batches. It is `()` if the operator only turns the lengths into something else.
        state_is_mean: The `state` is moving averages that training does not read, so workers may average it late.
        first_output: For a loss that also gives predictions. From the arguments, the `(type, arguments)` of a chain
            of operators that makes the first output from the first input alone, so that `predict` needs no labels.
        reaches: What it touches outside the net. A model from a file may not hold such an operator.
    """
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ArgumentError('Name the operator, as in @operator("Swish").')

    def register(body: Body) -> Body:
        if bags and "lengths" not in inspect.signature(body).parameters:
            raise ArgumentError(f"{names[0]} declares bags, so one of its inputs must be called lengths.")
        for name in names:
            if name in _SCHEMAS and _home(_SCHEMAS[name].body) != _home(body):
                raise ArgumentError(f"The operator {name!r} exists already, as {_home(_SCHEMAS[name].body)}.")
        for name in names:
            _SCHEMAS[name] = OperatorSchema(
                name,
                body,
                outputs=outputs,
                host=host,
                differentiable=differentiable,
                sparse_gradient=sparse_gradient or {},
                gradient=gradient,
                state=state,
                ragged=ragged,
                ignored=ignored,
                refused=refused,
                to_file=to_file,
                indices=indices,
                uses=uses,
                bags=bags,
                state_is_mean=state_is_mean,
                first_output=first_output,
                reaches=reaches,
            )
        return body

    return register


def _home(body: Callable[..., Any]) -> str:
    """Where a body is defined. Running a notebook's cell again may replace an operator; nothing else may."""
    return f"{getattr(body, '__module__', '')}.{getattr(body, '__qualname__', type(body).__name__)}"


def find(name: str) -> OperatorSchema | None:
    """The schema of an operator, or None."""
    if name not in _SCHEMAS and name in DEFERRED:
        importlib.import_module(DEFERRED[name])
    if name not in _SCHEMAS and (plain := name.rpartition("_")[0]) in NUMBERED:
        return _SCHEMAS[plain]
    return _SCHEMAS.get(name)


def lookup(name: str) -> OperatorSchema:
    """The schema of an operator. An unknown name raises an error that suggests the nearest known one."""
    if (schema := find(name)) is None:
        raise UnknownOperatorError(f"{name} is not a registered operator.{name_hint(name, operator_names())}")
    return schema


def operator_names() -> list[str]:
    """The names of all registered operators, sorted."""
    return sorted({*_SCHEMAS, *DEFERRED})
