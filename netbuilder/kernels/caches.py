"""The sizes of one core's caches. No small library tells them, so each system is asked in its own way."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from pathlib import Path

LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_WINDOWS_ENTRY = struct.Struct("<8xi4xB3xIi4x")
"""Of a SYSTEM_LOGICAL_PROCESSOR_INFORMATION: its relationship, and a cache's level, size and type."""
_WINDOWS_CACHE, _WINDOWS_INSTRUCTIONS = 2, 1


def _on_linux(level: int) -> int:
    for folder in sorted(LINUX_CACHES.glob("index*")):
        if int((folder / "level").read_text()) == level and "Instruction" not in (folder / "type").read_text():
            return 1024 * int((folder / "size").read_text().strip().removesuffix("K"))
    return 0


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _on_macos(level: int) -> int:
    """Apple's own chips describe their fast cores apart, and several of those share an L2."""
    name = "l1dcachesize" if level == 1 else "l2cachesize"
    sharers = _sysctl("hw.perflevel0.cpusperl2") if level == 2 else 1
    return _sysctl(f"hw.perflevel0.{name}") // max(sharers, 1) or _sysctl(f"hw.{name}")


def _on_windows(level: int) -> int:
    table, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
    if sys.platform != "win32" or not ctypes.windll.kernel32.GetLogicalProcessorInformation(table, ctypes.byref(size)):
        return 0
    entries = _WINDOWS_ENTRY.iter_unpack(table.raw[: size.value])
    caches = (entry[1:] for entry in entries if entry[0] == _WINDOWS_CACHE)
    return next((nbytes for each, nbytes, kind in caches if each == level and kind != _WINDOWS_INSTRUCTIONS), 0)


@functools.cache
def data_cache_bytes(level: int) -> int:
    """0 if the system does not say."""
    try:
        return {"darwin": _on_macos, "win32": _on_windows}.get(sys.platform, _on_linux)(level)
    except (OSError, ValueError):
        return 0
