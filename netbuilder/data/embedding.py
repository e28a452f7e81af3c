"""The first layer of a net for tables: a learned vector for each number, category and text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from netbuilder.brew.layer import Blob, parameter, record
from netbuilder.core import BlobReference
from netbuilder.data.columns import Amount, Bag, Category, Field
from netbuilder.data.encoding import TableEncoding
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.parameter_info import ParameterTags as Tags

_USUAL_DIM, _USUAL_WIDTH = 8, 512
_SOFT_LIMIT = 4.0
_MOST_IDS = 2**24  # they travel as float32
_MOST_DENSE_ROWS = 10_000
"""A table up to this size is updated whole, so that weight decay and averaging reach every row."""


def embed_columns(
    model: ModelHelper, blob_in: Blob, blob_out: Blob, encoding: TableEncoding, dim: int | None = None
) -> BlobReference:
    """Turn the `features` of an encoding that was fitted with `embed=True` into vectors, laid side by side.

    A number gives itself, softly clipped, and `dim - 1` learned piecewise linear functions of it (Gorishniy, Rubachev
    and Babenko, 2022). A category gives a vector of `dim`, and a text the scaled sum of its words' vectors.

    Args:
        blob_in: Of shape (rows, encoding.width).
        dim: By default 8, or less for a table of more than 64 inputs.

    The parameters `<blob_out>_numbers`, `_categories` and `_words<k>` are tagged WEIGHT and EMBEDDING.

        x = embed_columns(model, "data", "embed", encoding)
    """
    if not encoding._embeds:
        raise ModelError("embed_columns needs an encoding that was fitted with embed=True; in a config, data.embed.")
    fields = encoding._fields
    dim = _usual_dim(fields) if dim is None else dim
    if not isinstance(dim, int) or dim < 1:
        raise ModelError(f"The dim of embed_columns is a whole number of at least 1, not {dim!r}.")
    layer, vectors = _Layer(model, blob_in, blob_out), []
    if amounts := [each for each in fields if isinstance(each, Amount)]:
        vectors += layer.numbers(amounts, dim - 1)
    if categories := [each for each in fields if isinstance(each, Category)]:
        vectors.append(layer.categories(categories, max(dim, 2)))
    for index, bag in enumerate(each for each in fields if isinstance(each, Bag)):
        vectors.append(layer.words(bag, f"_words{index + 1}", 2 * max(dim, 4)))
    return model.net.Concat(vectors, [blob_out, "_" + blob_out + "_sizes"], axis=1)[0]


def learns_vectors(encoding: TableEncoding) -> bool:
    """Whether the layer has parameters by default. Hundreds of numbers go in as they are."""
    fields = encoding._fields
    return any(not isinstance(x, Amount) or (_usual_dim(fields) > 1 and len(x.knots) > 1) for x in fields)


def _usual_dim(fields: Sequence[Field]) -> int:
    return max(1, min(_USUAL_DIM, _USUAL_WIDTH // len(fields)))


class _Layer:
    """Records the operators. It takes the input's columns from left to right."""

    def __init__(self, model: ModelHelper, blob_in: Blob, name: Blob) -> None:
        self.model, self.blob_in, self.name = model, blob_in, name
        self.taken = self.recorded = 0

    def numbers(self, amounts: Sequence[Amount], dim: int) -> list[BlobReference]:
        x = self._next(len(amounts))
        # A soft limit keeps an outlier from swamping the other inputs, and leaves usual values nearly as they are.
        clipped = self._op("Scale", self._op("Tanh", self._op("Scale", x, scale=1 / _SOFT_LIMIT)), scale=_SOFT_LIMIT)
        pieces = max(len(each.knots) for each in amounts) - 1
        if not (dim and pieces):
            return [clipped]
        middles, slopes = np.zeros((2, len(amounts), 1, pieces))
        for index, knots in enumerate(np.array(each.knots) for each in amounts):
            middles[index, 0, : len(knots) - 1] = (knots[1:] + knots[:-1]) / 2
            slopes[index, 0, : len(knots) - 1] = 1 / np.maximum(np.diff(knots), 1e-30)
        # One ramp for each piece, in the shape (columns, rows, pieces).
        stacked = self._op("ExpandDims", self._op("Transpose", x), dims=[2])
        lines = self._op("Mul", self._op("Sub", stacked, self._constant(middles)), self._constant(slopes))
        ramps = self._op("Clip", lines, min=-0.5, max=0.5)
        curves = self._op("BatchMatMul", ramps, self._parameter("_numbers", [len(amounts), pieces, dim], 0.02))
        return [clipped, self._op("Flatten", self._op("Transpose", curves, axes=[1, 0, 2]))]

    def categories(self, categories: Sequence[Category], dim: int) -> BlobReference:
        ends = np.cumsum([each.size + 1 for each in categories])
        if ends[-1] > _MOST_IDS:
            raise ModelError(f"The table has {ends[-1]:,} categories, and {_MOST_IDS:,} fit. Ignore a column of ids.")
        ids = self._op("Add", self._next(len(categories)), self._constant(np.r_[0, ends[:-1]]))
        return self._op("Flatten", self._looked_up(ids, "_categories", int(ends[-1]), dim))

    def words(self, bag: Bag, suffix: str, dim: int) -> BlobReference:
        ids = self._next(bag.slots)
        counted = self._op("Clip", ids, max=1.0)
        roots = self._op("Sqrt", self._op("Clip", self._op("ReduceSum", counted, axes=[1]), min=1.0))
        weights = self._op("ExpandDims", self._op("Div", counted, roots), dims=[2])
        weighted = self._op("Mul", self._looked_up(ids, suffix, bag.size + 1, dim), weights)
        return self._op("ReduceSum", weighted, axes=[1], keepdims=False)

    def _looked_up(self, ids: BlobReference, suffix: str, rows: int, dim: int) -> BlobReference:
        # Vectors start near zero, so that a value that is rare or unseen counts as an average one.
        table = self._parameter(suffix, [rows, dim], 0.02)
        indices = self._op("Cast", ids, to="int32")
        return self._op("Gather", table, indices, dense_gradient=rows <= _MOST_DENSE_ROWS)

    def _next(self, columns: int) -> BlobReference:
        self.taken += columns
        return self._op("Slice", self.blob_in, starts=[0, self.taken - columns], ends=[-1, self.taken])

    def _parameter(self, suffix: str, shape: list[int], deviation: float) -> BlobReference:
        fill = ("GaussianFill", {"std": deviation})
        return parameter(self.model, self.name + suffix, shape, [Tags.WEIGHT, Tags.EMBEDDING], fill)

    def _constant(self, values: np.ndarray) -> BlobReference:
        return self._op("GivenTensorFill", shape=list(values.shape), values=values.astype(np.float32).ravel())

    def _op(self, kind: str, *inputs: Blob, **arguments: Any) -> BlobReference:
        self.recorded += 1
        output = "_" + self.name + f"_{kind.lower()}{self.recorded}"
        return record(self.model, kind, inputs, output, **arguments)[0]
