"""Goes on from a checkpoint if there is one, up to a number of steps. Arguments: the servers, and that number."""

import sys
from pathlib import Path

from netbuilder import Trainer
from netbuilder.training import Callback
from tests.support.ranks import nets

PATH = "run.safetensors"


class _Halt(Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, trainer, logs):
        if trainer.steps == self.steps:
            raise KeyboardInterrupt


def train(trainer, steps):
    """Stops in the middle of an epoch of four steps."""
    try:
        trainer.fit(nets.purchases(14), batch_size=4, epochs=9, callbacks=[_Halt(steps)])
    except KeyboardInterrupt:
        return trainer


if __name__ == "__main__":
    trainer = Trainer(nets.recommender(), "loss", seed=1, strategy=nets.strategy(sys.argv[1]))
    if Path(PATH).exists():
        trainer.load(PATH)
    train(trainer, int(sys.argv[2])).save(PATH)
