"""Training, prediction, callbacks and checkpoints."""

from netbuilder.training.callbacks import (
    Callback,
    Checkpoint,
    CsvLog,
    EarlyStopping,
    GradientTolerance,
    OnEpoch,
    OnGradients,
    OnStep,
    ReduceRateOnPlateau,
    TensorBoard,
)
from netbuilder.training.confusion import ConfusionMatrix, confusion_matrix
from netbuilder.training.gradients import Gradients
from netbuilder.training.history import History
from netbuilder.training.loading import load
from netbuilder.training.metrics import Metric
from netbuilder.training.net import TrainedNet
from netbuilder.training.predicting.stream import Stream
from netbuilder.training.trainer import Trainer

__all__ = [
    "Callback",
    "Checkpoint",
    "ConfusionMatrix",
    "CsvLog",
    "EarlyStopping",
    "GradientTolerance",
    "Gradients",
    "History",
    "Metric",
    "OnEpoch",
    "OnGradients",
    "OnStep",
    "ReduceRateOnPlateau",
    "Stream",
    "TensorBoard",
    "TrainedNet",
    "Trainer",
    "confusion_matrix",
    "load",
]
