"""Names that are handed out once in a process."""

from __future__ import annotations

import threading


class UniqueNames:
    """Turns a second `a` into `a_1`."""

    def __init__(self) -> None:
        self._next_suffix: dict[str, int] = {}
        self._lock = threading.Lock()

    def claim(self, base: str) -> str:
        with self._lock:
            name = base
            while name in self._next_suffix:
                name = f"{base}_{self._next_suffix[base]}"
                self._next_suffix[base] += 1
            self._next_suffix[name] = 1
            return name

    def clear(self) -> None:
        self._next_suffix.clear()
