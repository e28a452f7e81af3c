"""The loader, on small files and a server of the test's own."""

import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from netbuilder.data import fashion_mnist, load_fashion_mnist
from netbuilder.errors import DataError
from tests.support.idx import idx_bytes, write_fashion_files

IMAGES = "train-images-idx3-ubyte.gz"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The address of a local server of `tmp_path / "served"`, whose files the loader trusts."""
    served = tmp_path / "served"
    write_fashion_files(served)
    digests = {file.stem: hashlib.sha256(gzip.decompress(file.read_bytes())).hexdigest() for file in served.iterdir()}
    monkeypatch.setattr(fashion_mnist, "_SHA256", dict(sorted(digests.items())))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_named_folder_is_read(tmp_path):
    images, labels = write_fashion_files(tmp_path)
    train, _ = load_fashion_mnist(tmp_path, download=False)
    assert_array_equal(train["data"], images[:, None], strict=True)
    assert_array_equal(train["label"], labels.astype(np.int32), strict=True)


def test_files_that_do_not_match_or_are_missing_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="download is off"):
        load_fashion_mnist(tmp_path, download=False)
    write_fashion_files(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(np.zeros(3, np.uint8)))
    with pytest.raises(DataError, match="one label for each"):
        load_fashion_mnist(tmp_path, download=False)


def test_missing_files_are_downloaded_once(tmp_path, mirror):
    _, first = load_fashion_mnist(tmp_path / "home", url=mirror)
    (tmp_path / "served" / IMAGES).unlink()
    _, second = load_fashion_mnist(tmp_path / "home", url=mirror)
    assert_array_equal(first["data"], second["data"])


@pytest.mark.parametrize(
    ("content", "message"), [(gzip.compress(b"other", mtime=0), "checksum"), (b"<html>", "downloaded"), (None, "404")]
)
def test_a_bad_download_is_not_kept(tmp_path, mirror, content, message):
    (tmp_path / "served" / IMAGES).unlink()
    if content:
        (tmp_path / "served" / IMAGES).write_bytes(content)
    with pytest.raises(DataError, match=message):
        load_fashion_mnist(tmp_path / "home", url=mirror)
    assert not (tmp_path / "home" / IMAGES).exists()


@pytest.mark.skipif(not fashion_mnist._DEBIAN_FOLDER.is_dir(), reason="dataset-fashion-mnist is not installed")
def test_the_checksums_are_those_of_the_debian_package():
    for name, digest in fashion_mnist._SHA256.items():
        packed = (fashion_mnist._DEBIAN_FOLDER / f"{name}.gz").read_bytes()
        assert hashlib.sha256(gzip.decompress(packed)).hexdigest() == digest
