"""Two workers and one server, of which the second worker is slow."""

import time

import numpy as np

from netbuilder import Trainer, distributed
from netbuilder.distributed.served import ServedStepper
from netbuilder.optimizer import SgdOptimizer
from tests.support.ranks import nets

lacking, compute = [], ServedStepper._compute


def watched(stepper, *arguments):
    lacking.append(stepper.state.count("trainer:steps") - int(stepper.state.memory["optimizer_iteration"].item()))
    time.sleep(0.01 * distributed.rank())
    return compute(stepper, *arguments)


ServedStepper._compute = watched
trainer = Trainer(
    nets.classifier(), "loss", optimizer=SgdOptimizer(0.1), seed=1, strategy=nets.strategy(1, staleness=2)
)
losses = trainer.fit(nets.points(150), batch_size=8, epochs=4)["loss"]
assert losses[-1] < 0.6 * losses[0]
assert trainer.get_state()["optimizer_iteration"].item() == trainer.steps == 76
assert max(lacking, default=0) <= 2
assert distributed.rank() or max(lacking) == 2, lacking

tables = Trainer(nets.recommender(), "loss", seed=1, strategy=nets.strategy(2, staleness=3))
assert np.isfinite(tables.fit(nets.purchases(40), batch_size=4, epochs=1)["loss"]).all()
print("result", losses, trainer.get_params()["fc1_w"].sum(), flush=True)
