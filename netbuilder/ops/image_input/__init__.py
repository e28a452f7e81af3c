"""`ImageInput`: batches of decoded, scaled and cropped images from a database. Channels are blue, green, red."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError, DataError
from netbuilder.limits import reserve
from netbuilder.ops.checks import require_at_least
from netbuilder.ops.files import checked_reader
from netbuilder.ops.image_input import pixels, records
from netbuilder.ops.registry import OpContext, operator
from netbuilder.proto.wire import DecodeError


@operator(
    "ImageInput",
    outputs=2,
    host=True,
    differentiable=False,
    ignored=("decode_threads", "no_prefetch", "output_sizes", "order"),
    refused={"max_decode_error_ratio": 0, "db": None, "db_type": None},
    reaches="readers",
)
def image_input(
    reader: Any,
    *,
    batch_size: int,
    crop: int,
    scale: int = -1,
    minsize: int = -1,
    random_scale: Sequence[int] = (),
    warp: bool = False,
    mirror: bool = False,
    is_test: bool = False,
    color: bool = True,
    mean: float = 0.0,
    std: float = 1.0,
    mean_per_channel: Sequence[float] = (),
    std_per_channel: Sequence[float] = (),
    scale_jitter_type: int = 0,
    color_jitter: bool = False,
    img_saturation: float = 0.4,
    img_brightness: float = 0.4,
    img_contrast: float = 0.4,
    color_lighting: bool = False,
    color_lighting_std: float = 0.1,
    bounding_ymin: int = -1,
    bounding_xmin: int = -1,
    bounding_height: int = -1,
    bounding_width: int = -1,
    use_caffe_datum: bool = False,
    label_type: int = 0,
    num_labels: int = 0,
    use_gpu_transform: bool = False,
    output_type: int | str = "float",
    op: OpContext,
) -> list[np.ndarray]:
    """The next images as float32 NHWC, or NCHW with `use_gpu_transform`; their labels; any other tensors."""
    source, rng, channels = checked_reader(reader), op.rng, 3 if color else 1
    require_at_least(1, batch_size=batch_size, crop=crop)
    if use_gpu_transform and str(output_type).lower() not in ("float", "1"):
        raise ArgumentError(f"output_type is {output_type!r}, but images come only as float. Leave it out")
    if scale_jitter_type not in (0, 1):
        raise ArgumentError(f"scale_jitter_type is 0, or 1 for crops of a random area, and not {scale_jitter_type}")
    layout = records.Layout(use_caffe_datum, label_type, num_labels, len(op.outputs) - 2)
    scaling = pixels.Scaling.of(scale, minsize, random_scale, warp, crop)
    shift, spread = _per_channel("mean", mean_per_channel or [mean]), _per_channel("std", std_per_channel or [std])
    if not spread.all():
        raise ArgumentError("std must not be 0")
    reserve(4 * batch_size * crop * crop * channels, "The batch of images")

    images, columns = np.empty((batch_size, crop, crop, channels), np.float32), []
    for place in range(batch_size):
        key = source.key()
        try:
            image, box, tensors = layout.read(source.read())
            image = pixels.decoded(image, channels)
        except DecodeError as error:
            raise DataError(f"the record {key!r} of {source.source!r} is damaged: {error}") from error
        image = pixels.boxed(image, box or (bounding_ymin, bounding_xmin, bounding_height, bounding_width))
        patch = pixels.random_patch(image, crop, rng) if scale_jitter_type and not is_test else None
        image = scaling.cropped(image, rng, centred=is_test) if patch is None else patch
        if mirror and not is_test and rng.random() < 0.5:
            image = image[:, ::-1]
        if color_jitter and color and not is_test:
            image = pixels.jittered(image, img_saturation, img_brightness, img_contrast, rng)
        if color_lighting and color and not is_test:
            image = image + pixels.lighting(color_lighting_std, rng)
        images[place] = (image - shift[:channels]) / spread[:channels]
        columns.append(tensors)
        if [(x.shape, x.dtype) for x in tensors] != [(x.shape, x.dtype) for x in columns[0]]:
            raise DataError(f"the record {key!r} of {source.source!r} has labels of another size or type than others")
    return [images.transpose(0, 3, 1, 2) if use_gpu_transform else images, *map(np.stack, zip(*columns, strict=True))]


def _per_channel(name: str, values: Sequence[float]) -> np.ndarray:
    if len(values) not in (1, 3):
        raise ArgumentError(f"{name}_per_channel needs one number or three, not {list(values)}")
    return np.resize(np.array(values, np.float32), 3)
