"""Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence)."""

from __future__ import annotations

import gzip
import hashlib
import io
import os
import sys
import zlib
from pathlib import Path

import numpy as np

from netbuilder.atomic import replacing
from netbuilder.data.arrays import read_idx
from netbuilder.data.files import FilePath
from netbuilder.errors import DataError, MissingFileError

FASHION_MNIST_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip

_DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# Of the unpacked content, since mirrors compress it in different ways.
_SHA256 = {
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}
_MAX_FILE_BYTES = 64 << 20
_TIMEOUT_SECONDS = 30

Split = dict[str, np.ndarray]


def load_fashion_mnist(
    folder: FilePath | None = None, *, download: bool = True, url: str = _URL
) -> tuple[Split, Split]:
    """The training and test sets, each `{"data": uint8 of shape (rows, 1, 28, 28), "label": int32}`.

    Args:
        folder: Where the four IDX files are, gzipped or not. By default, where the Debian package
            `dataset-fashion-mnist` puts them, or else the user's cache folder.
        download: Whether to fetch the files that the folder lacks. Each is checked against its SHA-256.
        url: The address to fetch them from.
    """
    home = _default_folder() if folder is None else Path(folder).expanduser()
    for name in _SHA256:
        if _find(home, name) is None:
            if not download:
                raise MissingFileError(f"{home} has neither {name} nor {name}.gz, and download is off.")
            _download(f"{url.rstrip('/')}/{name}.gz", home / f"{name}.gz", _SHA256[name])
    return _read_split(home, "train"), _read_split(home, "t10k")


def _default_folder() -> Path:
    if all(_find(_DEBIAN_FOLDER, name) for name in _SHA256):
        return _DEBIAN_FOLDER
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "netbuilder-data" / "fashion-mnist"


def _find(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def _read_split(folder: Path, prefix: str) -> Split:
    names = f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"
    images, labels = (read_idx(_find(folder, name) or folder / name) for name in names)
    if images.shape[1:] != (28, 28) or labels.shape != images.shape[:1]:
        raise DataError(
            f"{folder}: {names[0]} and {names[1]} have the shapes {images.shape} and {labels.shape}, "
            "where one label for each 28 by 28 image is expected."
        )
    return {"data": images[:, None], "label": labels.astype(np.int32)}


def _download(url: str, path: Path, sha256: str) -> None:
    import http.client  # these two are slow to import, and seldom needed
    import urllib.request

    print(f"Downloading {url} to {path.parent}", file=sys.stderr)
    way_out = "Install the Debian package dataset-fashion-mnist, or name a folder that holds the four files."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            packed = response.read(_MAX_FILE_BYTES)
        content = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(_MAX_FILE_BYTES)
        if hashlib.sha256(content).hexdigest() != sha256:
            raise DataError(f"{url} does not have the expected checksum, so it was not kept. {way_out}")
        with replacing(path) as file:
            file.write(packed)
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise DataError(f"{url} cannot be downloaded to {path.parent} ({error}). {way_out}") from error
