"""Name scopes and device scopes. They are kept for each thread and each asyncio task."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

from netbuilder.errors import UsageError
from netbuilder.proto.caffe2_pb2 import DeviceOption

__all__ = ["CurrentDeviceScope", "CurrentNameScope", "DeviceScope", "EmptyDeviceScope", "EmptyNameScope", "NameScope"]

T = TypeVar("T")

_NAMESCOPE_SEPARATOR = "/"
_names: ContextVar[str] = ContextVar("name scope", default="")
_device: ContextVar[DeviceOption | None] = ContextVar("device scope", default=None)


@contextlib.contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def CurrentNameScope() -> str:
    """The prefix that strings get when an operator takes them as blob names."""
    return _names.get()


def CurrentDeviceScope() -> DeviceOption | None:
    """The device option that new operators get."""
    return _device.get()


@contextlib.contextmanager
def NameScope(prefix: str, reset: bool = False) -> Iterator[None]:
    """Add `prefix/` to the name scope, or with `reset` replace the scope by it."""
    if not isinstance(prefix, str):
        raise UsageError(f"NameScope takes a string, not {type(prefix).__name__}.")
    with holding(_names, ("" if reset else _names.get()) + (prefix + _NAMESCOPE_SEPARATOR if prefix else "")):
        yield


@contextlib.contextmanager
def DeviceScope(scope: DeviceOption | None, node_name: str | None = None) -> Iterator[None]:
    """Give new operators a device option. The node name and the tags of an outer scope carry over."""
    if scope and not isinstance(scope, DeviceOption):
        raise UsageError(f"DeviceScope takes a DeviceOption, such as core.DeviceOption(caffe2_pb2.CPU), not {scope!r}.")
    if not scope and not node_name:
        raise UsageError("DeviceScope needs a DeviceOption or a node name.")
    option, outer = DeviceOption(), _device.get()
    if scope:
        option.CopyFrom(scope)
    if node_name:
        option.node_name = node_name
    if outer is not None:
        if outer.HasField("node_name") and not option.HasField("node_name"):
            option.node_name = outer.node_name
        option.extra_info.extend(outer.extra_info)
    option.extra_info.sort()
    with holding(_device, option):
        yield


def EmptyNameScope() -> contextlib.AbstractContextManager[None]:
    """Leave all name scopes for the length of a block."""
    return holding(_names, "")


def EmptyDeviceScope() -> contextlib.AbstractContextManager[None]:
    """Leave all device scopes for the length of a block."""
    return holding(_device, None)
