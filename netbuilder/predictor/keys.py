"""The keys under which an exported predictor holds its parts."""

from types import SimpleNamespace

__all__ = ["predictor_constants"]

_KEYS = (
    "GLOBAL_INIT_NET_TYPE",
    "INPUTS_BLOB_TYPE",
    "MULTI_PREDICTOR",
    "OUTPUTS_BLOB_TYPE",
    "PARAMETERS_BLOB_TYPE",
    "PREDICT_INIT_NET_TYPE",
    "PREDICT_NET_TYPE",
    "SHAPE_INFO_BLOB",
    "SINGLE_PREDICTOR",
    "TRAIN_INIT_PLAN_TYPE",
    "TRAIN_PLAN_TYPE",
)

predictor_constants = SimpleNamespace(
    META_NET_DEF="!!META_NET_DEF", PREDICTOR_DBREADER="!!PREDICTOR_DBREADER", **{key: key for key in _KEYS}
)
