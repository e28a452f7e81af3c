"""What a `Trainer` needs to know of a way to spread its work. `netbuilder.distributed` has the ways."""

from __future__ import annotations

from typing import TYPE_CHECKING

from netbuilder.errors import ArgumentError

if TYPE_CHECKING:
    from netbuilder.training.trainer import Trainer


class Strategy:
    """Chooses the kind of trainer that this process gets."""

    def _trainer_type(self) -> type[Trainer] | None:
        """None if this process does all the work."""
        raise NotImplementedError


def trainer_type(asked: type[Trainer], strategy: object) -> type[Trainer]:
    """The class of `asked(..., strategy=strategy)`. A user's subclass keeps its methods."""
    if not isinstance(strategy, Strategy):
        raise ArgumentError(
            f"strategy must be an object such as netbuilder.distributed.AllReduce() or ParameterServer(), "
            f"not {strategy!r}."
        )
    chosen = strategy._trainer_type()
    if chosen is None:
        return asked
    return chosen if issubclass(chosen, asked) else type(asked.__name__, (asked, chosen), {})
