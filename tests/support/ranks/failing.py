"""One rank fails. Arguments: the servers, that rank, how it fails, and when."""

import os
import signal
import sys
import time

from netbuilder import Trainer, distributed
from netbuilder.optimizer import AdamOptimizer
from netbuilder.training import Checkpoint, OnStep
from tests.support.ranks import nets

servers, culprit, way, moment = sys.argv[1:]


def fail(at):
    if at == moment and distributed.rank() == int(culprit):
        if way == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif way == "interrupt":
            return os.kill(os.getpid(), signal.SIGINT)
        elif way.startswith("exit"):
            sys.exit(int(way[4:]))
        raise RuntimeError("the disk is on fire")


fail("start")
trainer = Trainer(nets.classifier(), "loss", optimizer=AdamOptimizer(0.01), seed=1, strategy=nets.strategy(servers))
callbacks = [OnStep(lambda trainer, _: fail(str(trainer.steps))), Checkpoint("last.safetensors", every_steps=3)]
try:
    trainer.fit(nets.points(20), batch_size=4, epochs=2, callbacks=callbacks)
except KeyboardInterrupt:
    print(f"interrupted after {trainer.steps}.", flush=True)
fail("end")
if moment == "end":
    time.sleep(3600)
