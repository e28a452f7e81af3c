"""Tags, and the record that a model keeps of each parameter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from netbuilder import core
from netbuilder.errors import ModelError

if TYPE_CHECKING:
    from netbuilder.modifier_context import Choice
    from netbuilder.optimizer import Optimizer
    from netbuilder.regularizer import Regularizer

__all__ = ["ParameterInfo", "ParameterTags"]


class ParameterTags:
    """The tags that helpers give to parameters. Any other string is a tag too."""

    BIAS = "BIAS"
    WEIGHT = "WEIGHT"
    COMPUTED_PARAM = "COMPUTED_PARAM"
    """State that operators compute and no optimizer trains, such as running statistics."""
    NORM = "NORM"
    """The scale (also a WEIGHT) or the shift (also a BIAS) of a normalization."""
    EMBEDDING = "EMBEDDING"
    """A table (also a WEIGHT) whose rows are looked up by id."""


class ParameterInfo:
    """One parameter: its blob, shape and tags, and what the contexts chose for it.

    Attributes:
        location: The file and line that created it.
        choice: The entry of a `UseOptimizer` block that gave it its optimizer, if one did.
        open_keys: The keys of the `UseOptimizer` blocks that were open then, with the lines that opened them.
    """

    def __init__(
        self,
        param_id: int | None,
        param: core.BlobReference,
        key: Any = None,
        shape: Sequence[int] | None = None,
        length: int | None = None,
        grad: core.BlobReference | core.GradientSlice | None = None,
        blob_copy: dict[int, core.BlobReference] | None = None,
    ) -> None:
        if not isinstance(param, core.BlobReference):
            raise ModelError(f"A parameter is a BlobReference, and {param!r} is not. Use core.BlobReference(name).")
        self.param_id = param_id
        self.name = str(param)
        self.blob = param
        self.key = key
        self.shape = shape
        self.length = max(1, length or 1)
        self.grad = grad
        self._listed_grad = grad
        self.blob_copy = blob_copy
        self.tags: tuple[str, ...] = ()
        self.location = ""
        self.optimizer: Optimizer | None = None
        self.choice: Choice[Optimizer] | None = None
        self.open_keys: dict[str, str] = {}
        self.regularizer: Regularizer | None = None

    @property
    def parameter(self) -> core.BlobReference:
        return self.blob

    @property
    def size(self) -> int | None:
        """The number of elements, if the shape is known."""
        return None if self.shape is None else math.prod(self.shape)

    @property
    def is_computed(self) -> bool:
        return ParameterTags.COMPUTED_PARAM in self.tags

    @property
    def is_frozen(self) -> bool:
        return bool(getattr(self.optimizer, "frozen", False))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"ParameterInfo({self.name!r}, shape={self.shape}, tags={self.tags})"
