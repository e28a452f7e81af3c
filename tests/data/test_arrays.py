"""IDX, .npy and .npz files read back exactly, and damaged ones are refused by name."""

import gzip
import io
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from netbuilder.data import read_array, read_idx, read_npy, read_npz
from netbuilder.errors import ArgumentError, DataError, MemoryLimitError
from tests.support.idx import idx_bytes

VALUES = np.arange(24).reshape(2, 3, 4)


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


WRITERS = {
    "idx": idx_bytes,
    "npy": lambda array: saved(np.save, array),
    "fortran": lambda array: saved(np.save, np.asfortranarray(array)),
    "big-endian": lambda array: saved(np.save, array.astype(array.dtype.newbyteorder(">"))),
    "npz": lambda array: saved(np.savez, x=array),
    "deflated": lambda array: saved(np.savez_compressed, x=array),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sample.bin"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_format_is_told_by_content_and_reads_back(path, writer, pack):
    for dtype in ("u1", "i1", "i2", "i4", "f4", "f8"):
        for array in (VALUES.astype(dtype), np.zeros((0, 3), dtype)):
            path.write_bytes(pack(WRITERS[writer](array)))
            assert_array_equal(read_array(path), array, strict=True)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("writer", ["idx", "npy", "deflated"])
def test_a_file_cut_anywhere_is_refused(path, writer, pack):
    content = pack(WRITERS[writer](VALUES.astype("i2")))
    for length in range(0, len(content), 3):
        path.write_bytes(content[:length])
        with pytest.raises(DataError, match=r"sample\.bin"):
            read_array(path)


def test_an_altered_archive_is_refused_or_reads_right(path):
    content = WRITERS["deflated"](VALUES)
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x0C]) + content[index + 1 :])
        try:
            assert_array_equal(read_array(path), VALUES)
        except (DataError, ArgumentError, MemoryLimitError) as error:
            assert "sample.bin" in str(error)


def test_a_huge_claim_allocates_nothing(path):
    header = struct.pack(">HBB3I", 0, 0x08, 3, 2**20, 2**20, 2**20)
    path.write_bytes(header)
    with pytest.raises(DataError, match="cut short"):
        read_idx(path)
    path.write_bytes(gzip.compress(header))
    with pytest.raises(MemoryLimitError, match=r"sample\.bin"):
        read_idx(path)


def test_bytes_after_the_values_are_refused(path):
    path.write_bytes(gzip.compress(WRITERS["npy"](VALUES) * 2))
    with pytest.raises(DataError, match="several arrays"):
        read_npy(path)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_pickles_are_refused(path, save):
    path.write_bytes(saved(save, np.array([{}], object)))
    with pytest.raises(DataError, match="pickled"):
        read_array(path)


def test_arrays_are_chosen_by_key(path):
    path.write_bytes(saved(np.savez, data=VALUES, label=np.array(["cat", "dög"])))
    assert list(read_npz(path)) == ["data", "label"]
    assert read_array(path, "label").tolist() == ["cat", "dög"]
    with pytest.raises(DataError, match="Did you mean 'label'"):
        read_array(path, "labels")
    with pytest.raises(ArgumentError, match="Choose one"):
        read_array(path)


def test_only_a_plain_file_can_be_mapped(path):
    path.write_bytes(WRITERS["fortran"](VALUES))
    mapped = read_npy(path, mmap=True)
    assert isinstance(mapped, np.memmap)
    assert_array_equal(mapped, VALUES)
    packed = path.with_suffix(".gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(ArgumentError, match="compressed"):
        read_npy(packed, mmap=True)
