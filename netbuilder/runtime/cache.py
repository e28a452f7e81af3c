"""Object code on disk: one checksummed file for each key, so no index can go stale and no writer needs a lock."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import threading
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    """NETBUILDER_CACHE_DIR, or the user's own cache folder."""
    if chosen := os.environ.get("NETBUILDER_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual), "netbuilder")


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """The code stored under `key`, unless it is missing or damaged."""
    try:
        stored = (folder() / f"{key}.kernel").read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    """Store `code` if the disk allows; the cache only saves time."""
    draft = folder() / f"{key}.{os.getpid()}.{threading.get_ident()}.draft"
    with contextlib.suppress(OSError):
        try:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(_digest(key, code) + code)
            draft.replace(folder() / f"{key}.kernel")
        finally:
            draft.unlink(missing_ok=True)
