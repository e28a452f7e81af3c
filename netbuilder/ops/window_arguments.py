"""Caffe2's many spellings of a sliding window, and its rules for padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from netbuilder.errors import ArgumentError
from netbuilder.graph import Shape
from netbuilder.ops.layout import Order

Pads = list[tuple[int, int]]

# The values of `legacy_pad`.
EXPLICIT, VALID, SAME, ROUND_UP = range(4)


def per_axis(
    name: str, count: int, default: int | None, one: int | None, many: Sequence[int], named: Sequence[int | None]
) -> Shape:
    """One size for each of `count` places, from `name`, from its plural, or from the likes of `name_h`."""
    if many and len(many) != count:
        raise ArgumentError(f"{name}s needs {count} value(s) for this input, not {list(many)}.")
    if any(size is not None for size in named) and len(named) != count:
        raise ArgumentError(f"This input has no height and width. Give {name}s, with {count} value(s).")
    sizes = []
    for place in range(count):
        given = {one, many[place] if many else None, named[place] if len(named) == count else None} - {None}
        if len(given) > 1:
            raise ArgumentError(f"The {name} is given in several ways that disagree. Keep one of them.")
        size = given.pop() if given else default
        if size is None:
            raise ArgumentError(f"The {name} is missing. Give {name}, or {name}s with one value for each axis.")
        sizes.append(size)
    return tuple(sizes)


def _positive(name: str, sizes: Shape) -> Shape:
    if min(sizes) < 1:
        raise ArgumentError(f"Each {name} must be 1 or more, not {list(sizes)}.")
    return sizes


@dataclass
class Padding:
    """Widths to add around an image. `pads` lists all the starts, then all the ends."""

    order: Order = "NCHW"
    pad: int | None = None
    pads: Sequence[int] = ()
    pad_t: int | None = None
    pad_l: int | None = None
    pad_b: int | None = None
    pad_r: int | None = None

    def given_pads(self, rank: int) -> Pads:
        widths = per_axis("pad", 2 * rank, 0, self.pad, self.pads, (self.pad_t, self.pad_l, self.pad_b, self.pad_r))
        return list(zip(widths[:rank], widths[rank:], strict=True))


@dataclass
class Window(Padding):
    """A kernel that moves over a padded image."""

    kernel: int | None = None
    kernels: Sequence[int] = ()
    kernel_h: int | None = None
    kernel_w: int | None = None
    stride: int | None = None
    strides: Sequence[int] = ()
    stride_h: int | None = None
    stride_w: int | None = None
    legacy_pad: int = EXPLICIT

    @property
    def has_kernel(self) -> bool:
        return bool(self.kernels) or any(size is not None for size in (self.kernel, self.kernel_h, self.kernel_w))

    def kernel_sizes(self, rank: int) -> Shape:
        sizes = per_axis("kernel", rank, None, self.kernel, self.kernels, (self.kernel_h, self.kernel_w))
        return _positive("kernel", sizes)

    def stride_sizes(self, rank: int) -> Shape:
        sizes = per_axis("stride", rank, 1, self.stride, self.strides, (self.stride_h, self.stride_w))
        return _positive("stride", sizes)

    def given_pads(self, rank: int) -> Pads:
        pads = super().given_pads(rank)
        if self.legacy_pad not in (EXPLICIT, VALID, SAME, ROUND_UP):
            raise ArgumentError(f"legacy_pad must be 0, 1 (valid), 2 (same) or 3 (round up), not {self.legacy_pad}.")
        if self.legacy_pad in (VALID, SAME) and any(map(any, pads)):
            raise ArgumentError(f"legacy_pad={self.legacy_pad} chooses the padding, so leave the pad out.")
        if min(map(min, pads)) < 0:
            raise ArgumentError(f"No pad may be negative, but they are {pads}.")
        return pads


@dataclass
class DilatedWindow(Window):
    """A window whose taps may lie apart."""

    dilation: int | None = None
    dilations: Sequence[int] = ()
    dilation_h: int | None = None
    dilation_w: int | None = None

    def over(self, space: Shape, kernel: Shape) -> tuple[Shape, Pads, Shape]:
        """The strides, pads and dilations with which the primitives slide `kernel` over the sizes `space`."""
        rank = len(space)
        strides = self.stride_sizes(rank)
        named = (self.dilation_h, self.dilation_w)
        dilations = _positive("dilation", per_axis("dilation", rank, 1, self.dilation, self.dilations, named))
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        pads = [self._pad(*axis) for axis in zip(space, spans, strides, self.given_pads(rank), strict=True)]
        return strides, pads, dilations

    def _pad(self, size: int, span: int, stride: int, given: tuple[int, int]) -> tuple[int, int]:
        if self.legacy_pad == SAME:
            missing = max(0, (size - 1) // stride * stride + span - size)
            return missing // 2, missing - missing // 2
        if self.legacy_pad == ROUND_UP:
            before = given[0]
            steps = -((span - size - 2 * before) // stride)
            if steps * stride >= size + before:  # The last window must start inside the image.
                steps -= 1
            return before, max(0, steps * stride + span - size - before)
        return given
