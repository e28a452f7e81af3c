"""Reads and writes what real Caffe2 gave for the cases: one small gzipped JSON file for each family."""

from __future__ import annotations

import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).parents[2] / "ops" / "recorded"


def _encode(array: np.ndarray) -> dict[str, Any]:
    values = array.ravel().tolist()
    if array.dtype == object:
        values = [value.decode("latin-1") for value in values]
    elif array.dtype == np.float32:
        values = [float(f"{value:.7g}") for value in values]
    return {"dtype": array.dtype.name, "shape": array.shape, "values": values}


def _decode(fields: dict[str, Any]) -> Any:
    if fields.keys() != {"dtype", "shape", "values"}:
        return fields
    values = fields["values"]
    if fields["dtype"] == "object":
        values = [value.encode("latin-1") for value in values]
    return np.array(values, fields["dtype"]).reshape(fields["shape"])


def write(family: str, records: dict[str, Any]) -> None:
    text = json.dumps(records, default=_encode, separators=(",", ":"))
    (FOLDER / f"{family}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def read(family: str) -> dict[str, Any]:
    """Case id to its `outputs`, its dense `gradients` (None where there is none) and which were `sparse`."""
    return json.loads(gzip.decompress((FOLDER / f"{family}.json.gz").read_bytes()), object_hook=_decode)
