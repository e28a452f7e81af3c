"""Makes operator definitions, and stamps each with its role and the user's line."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from netbuilder import scope
from netbuilder.core.blob import full_names
from netbuilder.ops import registry
from netbuilder.ops.python import register_functions
from netbuilder.proto import caffe2_pb2
from netbuilder.proto.caffe2_pb2 import OperatorDef, Role
from netbuilder.proto.values import make_argument, value_of

_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)
_role: ContextVar[Role] = ContextVar("role", default=Role.FORWARD)
_location: ContextVar[str | None] = ContextVar("location", default=None)

observers: list[Callable[[OperatorDef], Any]] = []
"""Each is called with every operator that is made; the workspace's immediate mode is one."""


def role(role: Role) -> contextlib.AbstractContextManager[None]:
    """Give the operators that are recorded inside a role other than FORWARD."""
    return scope.holding(_role, Role(role))


def recording_at(location: str) -> contextlib.AbstractContextManager[None]:
    """Say where the operators and parameters that are made inside come from, if that is no line of Python."""
    return scope.holding(_location, location)


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside netbuilder, and the `stacklevel` with which the caller's warning names it."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OURS):
        frame, level = frame.f_back, level + 1
    return frame, level


def user_location() -> str:
    """The "file:line" of the innermost caller outside netbuilder."""
    frame, _ = user_frame()
    return _location.get() or f"{frame.f_code.co_filename}:{frame.f_lineno}"


def CreateOperator(
    operator_type: str,
    inputs: Any,
    outputs: Any,
    name: str = "",
    control_input: Any = None,
    device_option: caffe2_pb2.DeviceOption | None = None,
    arg: Iterable[caffe2_pb2.Argument] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **kwargs: Any,
) -> OperatorDef:
    """An operator that belongs to no net yet. Other keywords become its arguments, unless they are None."""
    op = OperatorDef(
        type=operator_type,
        name=name,
        input=full_names(inputs),
        output=full_names(outputs),
        control_input=None if control_input is None else full_names(control_input),
        device_option=scope.CurrentDeviceScope() if device_option is None else device_option,
        arg=arg,
        engine=engine,
        debug_info=debug_info,
    )
    if (seed := kwargs.pop("random_seed", None)) is not None:
        op.device_option.random_seed = seed
    arguments = op.arg
    arguments._take([make_argument(key, value) for key, value in kwargs.items() if value is not None])

    frame, level = user_frame()
    op.role, op.caller = _role.get(), frame.f_code.co_name
    op.location = _location.get() or f"{frame.f_code.co_filename}:{frame.f_lineno}"
    if (schema := registry.find(operator_type)) is not None:
        for argument in arguments if schema.refused else ():
            if argument.name in schema.refused:
                schema.check_refused(argument.name, value_of(argument))
        schema.warn_of_unknown(names := [argument.name for argument in arguments], level)
        op.vetted = len(names)
    for observer in observers:
        observer(op)
    return op


def CreatePythonOperator(
    f: Any,
    inputs: Any,
    outputs: Any,
    grad_f: Any = None,
    pass_workspace: bool = False,
    python_func_type: Any = None,
    *args: Any,
    **kwargs: Any,
) -> OperatorDef:
    """An operator that calls `f(inputs, outputs)`. See `Net.Python`."""
    token = register_functions(f, grad_f, python_func_type, pass_workspace)
    return CreateOperator("Python", inputs, outputs, *args, token=token, **kwargs)


def IsOperator(op_type: str) -> bool:
    return registry.find(op_type) is not None


def IsOperatorWithEngine(op_type: str, engine: str) -> bool:
    """Each operator has only its default engine."""
    return IsOperator(op_type) and engine in ("", "DEFAULT")


def RefreshRegisteredOperators(trigger_lazy: bool = True) -> None:
    """Nothing needs refreshing: an operator can be recorded as soon as it is registered."""
