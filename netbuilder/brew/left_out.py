"""Caffe2's helpers that have no operator here. Each raises, and says what to do instead."""

from __future__ import annotations

from typing import Any, NoReturn

from netbuilder.brew.registry import helper
from netbuilder.errors import NetBuilderError

_PRUNE = "Use brew.fc under a pruner from netbuilder.compression."
_INSTEAD = {
    "fc_prune": _PRUNE,
    "fc_sparse": _PRUNE,
    "video_input": "Decode the files with another library, and feed the arrays.",
}


class HelperLeftOutError(NetBuilderError, NotImplementedError, AttributeError):
    """A helper of Caffe2's is not offered."""


def _register(name: str, instead: str) -> None:
    def refuse(model: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise HelperLeftOutError(f"netbuilder does not offer brew.{name}. {instead}")

    refuse.__name__ = name
    helper(refuse)


for _name, _instead in _INSTEAD.items():
    _register(_name, _instead)
