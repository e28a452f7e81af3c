"""IDX files, written from the format's description."""

import gzip
import struct

import numpy as np

_TYPE_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, _TYPE_CODES[array.dtype.str[1:]], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_fashion_files(folder, rows=40):
    """Four files with Fashion-MNIST's names and layout. An image's class is the place of its bright stripe."""
    folder.mkdir(parents=True, exist_ok=True)
    labels = (np.arange(rows) % 10).astype(np.uint8)
    images = np.random.default_rng(0).integers(0, 30, (rows, 28, 28), np.uint8)
    images[np.arange(rows), 4 + 2 * labels] = 255
    for prefix in ("train", "t10k"):
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(labels)))
    return images, labels
