"""Caffe2 copied a model to several devices through this module. Scripts import it, so it is here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from netbuilder.errors import NotOfferedError


def _not_offered(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotOfferedError(
            f"data_parallel_model.{name} is not offered. Build the model once: workspace.RunNet and Trainer use all "
            "cores of a machine by themselves. For several processes or machines, use netbuilder.distributed."
        )

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__doc__ = "Raises, and says what to do in its place."
    return refuse


AddBlobSync = _not_offered("AddBlobSync")
AddDistributedBlobSync = _not_offered("AddDistributedBlobSync")
ConvertNetForDevice = _not_offered("ConvertNetForDevice")
CreateNet = _not_offered("CreateNet")
ExtractPredictorNet = _not_offered("ExtractPredictorNet")
FinalizeAfterCheckpoint = _not_offered("FinalizeAfterCheckpoint")
GetCheckpointParams = _not_offered("GetCheckpointParams")
GetLearningRateBlobNames = _not_offered("GetLearningRateBlobNames")
OptimizeGradientMemory = _not_offered("OptimizeGradientMemory")
Parallelize = _not_offered("Parallelize")
Parallelize_BMUF = _not_offered("Parallelize_BMUF")
Parallelize_CPU = _not_offered("Parallelize_CPU")
Parallelize_CPU_BMUF = _not_offered("Parallelize_CPU_BMUF")
Parallelize_GPU = _not_offered("Parallelize_GPU")
Parallelize_GPU_BMUF = _not_offered("Parallelize_GPU_BMUF")
Parallelize_iDeep = _not_offered("Parallelize_iDeep")
RunInitNet = _not_offered("RunInitNet")
RunNet = _not_offered("RunNet")
RunWarmup = _not_offered("RunWarmup")
Synchronize = _not_offered("Synchronize")
