"""All blobs of a workspace or a trainer."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np

from netbuilder.compiler import Memory
from netbuilder.execution.deferral import Deferred
from netbuilder.execution.instructions import is_hidden
from netbuilder.execution.plans import PlanCache


class Store(MutableMapping[str, Any]):
    """Tensors of numbers live in `memory`, where plans reach them; strings, readers and the like in `objects`.

    Reading gives the live value, and writing copies an array. None is the value of a blob that is not initialized.
    """

    def __init__(self, memory: Memory | None = None, folder: str = ".", owner: Any = None) -> None:
        self.memory = Memory() if memory is None else memory
        self.objects: dict[str, Any] = {}
        self.plans = PlanCache()
        self.folder = folder
        """Where operators write their files."""
        self.owner = owner
        """The workspace, for Python operators that ask for it."""

    def __getitem__(self, name: str) -> Any:
        if name not in self.memory and isinstance(self.objects[name], Deferred):
            self.objects[name].compute(self.memory)
            del self.objects[name]
        return self.memory[name] if name in self.memory else self.objects[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray | np.number | np.bool_) and value.dtype.kind in "fiub":
            self.memory.put(name, value)
            self.objects.pop(name, None)
            return
        self.objects[name] = value.copy() if isinstance(value, np.ndarray) else value
        if name in self.memory:
            del self.memory[name]

    def __delitem__(self, name: str) -> None:
        if name in self.memory:
            del self.memory[name]
            self.objects.pop(name, None)
        else:
            del self.objects[name]

    def __contains__(self, name: object) -> bool:
        return name in self.memory or name in self.objects

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in dict.fromkeys([*self.memory, *self.objects]) if not is_hidden(name)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def discard_all(self, prefix: str) -> None:
        for name in [name for name in dict.fromkeys([*self.memory, *self.objects]) if name.startswith(prefix)]:
            del self[name]
