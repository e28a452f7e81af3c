"""What a record of an image database holds."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netbuilder.errors import ArgumentError
from netbuilder.proto.caffe2_legacy_pb2 import CaffeDatum
from netbuilder.proto.caffe2_pb2 import TensorProtos
from netbuilder.proto.values import elements_of
from netbuilder.proto.wire import DecodeError, parse_mirror


class Label(enum.IntEnum):
    """The values of `label_type`. A weighted label has its weights in the tensor after it."""

    SINGLE = 0
    SPARSE = 1
    DENSE = 2
    WEIGHTED_SPARSE = 3
    WEIGHTED_SINGLE = 4
    EMBEDDING = 5


_SINGLE = (Label.SINGLE, Label.WEIGHTED_SINGLE)


@dataclass(frozen=True)
class Layout:
    """A record is a `CaffeDatum`, or `TensorProtos`: the image, its label, `extras` tensors, and perhaps a box."""

    is_datum: bool
    label_type: int
    num_labels: int
    extras: int

    def __post_init__(self) -> None:
        if self.label_type not in tuple(Label):
            raise ArgumentError(f"label_type is a number from 0 to 5, not {self.label_type}")
        if self.label_type not in _SINGLE and self.num_labels < 1:
            raise ArgumentError(f"label_type={self.label_type} needs num_labels")
        if self.extras < 0 or (self.is_datum and (self.extras or self.label_type not in _SINGLE)):
            raise ArgumentError("it needs an output for the images and one for the labels. A CaffeDatum holds no more")

    def read(self, record: bytes) -> tuple[bytes | np.ndarray, Sequence[int] | None, list[np.ndarray]]:
        """A file's bytes or pixels; the box (top, left, height, width); and the label with the further tensors."""
        if self.is_datum:
            datum = parse_mirror(record, CaffeDatum)
            label = [np.array(datum.label, np.int32)]
            if datum.encoded:
                return datum.data, None, label
            planes = _shaped(np.frombuffer(datum.data, np.uint8), (datum.channels, datum.height, datum.width))
            return planes.transpose(1, 2, 0), None, label

        tensors = parse_mirror(record, TensorProtos).protos
        first = 3 if self.label_type in (Label.WEIGHTED_SPARSE, Label.WEIGHTED_SINGLE) else 2
        end = first + self.extras
        if len(tensors) < end:
            raise DecodeError(f"it holds {len(tensors)} tensor(s), not {end}. A CaffeDatum needs use_caffe_datum=True")
        values = [elements_of(tensor) for tensor in tensors]
        box = values[end] if len(values) == end + 1 else None
        if box is not None and (box.size, box.dtype.kind) != (4, "i"):
            raise DecodeError("its last tensor, which has no output, is no bounding box of four integers")
        if values[0].dtype == object and values[0].size == 1:
            image = values[0][0]
        else:
            image = _shaped(values[0], (*tensors[0].dims, 1)[:3])
        return image, None if box is None else box.tolist(), [self._label(*values[1:first]), *values[first:end]]

    def _label(self, label: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        if self.label_type not in (Label.SPARSE, Label.WEIGHTED_SPARSE):
            shape = () if self.label_type in _SINGLE else (self.num_labels,)
            if label.size != math.prod(shape) or label.dtype == object:
                raise DecodeError(f"its label is not {math.prod(shape)} number(s)")
            return label.reshape(shape)
        if label.dtype == object or not ((label >= 0) & (label < self.num_labels)).all():
            raise DecodeError(f"its labels {label.tolist()} must lie below num_labels, which is {self.num_labels}")
        if weights is not None and (weights.size != label.size or weights.dtype == object):
            raise DecodeError("it needs one weight for each label")
        dense = np.zeros(self.num_labels, label.dtype if weights is None else np.float32)
        dense[label.astype(int)] = 1 if weights is None else weights
        return dense


def _shaped(flat: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if flat.dtype != np.uint8 or len(shape) != 3 or min(shape) < 1 or math.prod(shape) != flat.size:
        raise DecodeError(f"its {flat.size} element(s) of {flat.dtype} are not the bytes of an image of {tuple(shape)}")
    return flat.reshape(shape)
