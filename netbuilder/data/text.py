"""Decode a text file as Windows, macOS and spreadsheets save them."""

from __future__ import annotations

import codecs
import re
import unicodedata
import warnings

from netbuilder.data.files import FilePath, read_bytes
from netbuilder.errors import ArgumentError, DataError, NetBuilderWarning

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF document",
    b"\x93NUMPY": "a .npy file",
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
}
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060]")
_END_OF_FILE = "\x1a"
_WORKING_COPIES = 8  # the bytes, the text, and the four bytes a character that the parser's buffer takes


def read_text(path: FilePath, encoding: str | None) -> str:
    """The text of a file, with plain line feeds, composed accents and no invisible marks."""
    content = read_bytes(path, _WORKING_COPIES)
    for magic, kind in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise DataError(f"{path} is {kind}, not a CSV file. Save or unpack it as CSV.")
    encoding = encoding or _guess_encoding(content, path)
    try:
        text = content.decode(encoding)
    except LookupError as error:
        raise ArgumentError(f"encoding={encoding!r} is not a text encoding that Python knows.") from error
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DataError(
            f"{path}, line {line}: the text is not valid {encoding}. Save the file as UTF-8, or name its encoding."
        ) from error
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip(_END_OF_FILE)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, line {line}: there is a NUL character, so this is not a text file, or is damaged.")
    return text if text.isascii() else unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


def _guess_encoding(content: bytearray, path: FilePath) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if content.startswith(mark):
            return encoding
    even, odd = content[0:2000:2].count(0), content[1:2000:2].count(0)
    if abs(odd - even) > len(content[:2000]) // 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    if content.isascii() or 0 in content:
        return "utf-8"
    as_utf8 = content.decode("utf-8", "replace")
    faults = as_utf8.count("\ufffd") - content.count("\ufffd".encode())
    # Text in a one-byte encoding is hardly ever valid UTF-8 by chance; a mixture is reported by line.
    if not faults or not as_utf8.replace("\ufffd", "").isascii():
        return "utf-8"
    warnings.warn(
        f"{path} is not UTF-8, so it is read as Windows-1252. If its accents come out wrong, name its encoding.",
        NetBuilderWarning,
        stacklevel=4,
    )
    return "cp1252"
