"""Decode a text file as Windows, macOS and spreadsheets save them."""

from __future__ import annotations

import re
import unicodedata
import warnings

import charset_normalizer

from netbuilder.data.files import FilePath, read_bytes
from netbuilder.errors import ArgumentError, DataError, NetBuilderWarning

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an old or a locked Excel workbook",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF document",
    b"\x93NUMPY": "a .npy file",
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
}
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060]")
_END_OF_FILE = "\x1a"
_WORKING_COPIES = 4  # the bytes, the text before and after it is tidied, and the cells


def decode(content: bytes | bytearray, path: FilePath, encoding: str | None = None) -> str:
    """The text of a table or a config. Unless `encoding` names one, charset-normalizer tells which it is in."""
    if encoding is not None:
        try:
            return content.decode(encoding)
        except LookupError as error:
            raise ArgumentError(f"encoding={encoding!r} is not a text encoding that Python knows.") from error
        except UnicodeError as error:
            raise DataError(f"{path} is not valid {encoding} ({error}). Name another encoding.") from error
    match = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None:
        raise DataError(f"{path} is not text in an encoding that can be told. Save it as UTF-8, or name its encoding.")
    if match.encoding != "utf_8" and not match.bom:
        name = "Windows-1252" if match.encoding == "cp1252" else "UTF-16"
        message = f"{path} is read as {name}. If its text comes out wrong, save it as UTF-8, or name its encoding."
        warnings.warn(message, NetBuilderWarning, stacklevel=4)
    return str(match)


def read_content(path: FilePath) -> bytearray:
    """A table's file, unpacked."""
    return read_bytes(path, _WORKING_COPIES)


def text_of(content: bytearray, path: FilePath, encoding: str | None) -> str:
    """The text of a CSV file, with plain line feeds, composed accents and no invisible marks."""
    for magic, kind in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise DataError(f"{path} is {kind}, not a CSV file. Tables are read from CSV, Parquet and .xlsx files.")
    text = decode(content, path, encoding)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip(_END_OF_FILE)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, line {line}: there is a NUL character, so this is not a text file, or is damaged.")
    return tidy(text)


def tidy(text: str) -> str:
    """With composed accents, and no invisible marks."""
    return text if text.isascii() else unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
