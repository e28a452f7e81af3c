"""What a checkpoint or an export holds, apart from any file. Pickles name this module."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Archive:
    """Named arrays and a JSON description. `kind` and `version` say how to read the description."""

    kind: str
    version: int
    description: dict[str, Any]
    arrays: Mapping[str, Any]
    digest: str = ""
    """The checksum of the file that it was read from."""
