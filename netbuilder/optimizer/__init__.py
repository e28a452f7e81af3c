"""Optimizers. Give one to parameters with `UseOptimizer`, or to all the rest with `build_*` or `Trainer`."""

from netbuilder.ops.updates.state import Param, Slot
from netbuilder.optimizer.adaptive import (
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    DecayAdagradOptimizer,
    FtrlOptimizer,
    GFtrlOptimizer,
    StormOptimizer,
    WngradOptimizer,
)
from netbuilder.optimizer.base import (
    AuxOptimizerParams,
    Frozen,
    Optimizer,
    _optimizer_instance_count,  # noqa: F401
    reset_optimizer_instance_count,
)
from netbuilder.optimizer.builders import (
    build_adadelta,
    build_adagrad,
    build_adam,
    build_adamw,
    build_decay_adagrad,
    build_fp16_sgd,
    build_ftrl,
    build_gftrl,
    build_lamb,
    build_lion,
    build_multi_precision_sgd,
    build_muon,
    build_rms_prop,
    build_schedule_free_adamw,
    build_sgd,
    build_storm,
    build_wngrad,
    build_yellowfin,
)
from netbuilder.optimizer.descent import (
    MultiPrecisionSgdOptimizer,
    RmsPropOptimizer,
    SgdOptimizer,
    WeightDecayBuilder,
    YellowFinOptimizer,
)
from netbuilder.optimizer.devices import (
    _get_param_to_device,  # noqa: F401
    get_param_device,
)
from netbuilder.optimizer.fallback import add_weight_decay, build, get_lr_injection, set_lr_injection
from netbuilder.optimizer.modern import (
    AdamWOptimizer,
    LambOptimizer,
    LionOptimizer,
    MuonOptimizer,
    ScheduleFreeAdamWOptimizer,
)
from netbuilder.optimizer.rule import RuleOptimizer, update_rule

__all__ = [
    "OPTIMIZERS",
    "AdadeltaOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "AdamWOptimizer",
    "AuxOptimizerParams",
    "DecayAdagradOptimizer",
    "Frozen",
    "FtrlOptimizer",
    "GFtrlOptimizer",
    "LambOptimizer",
    "LionOptimizer",
    "MultiPrecisionSgdOptimizer",
    "MuonOptimizer",
    "Optimizer",
    "Param",
    "RmsPropOptimizer",
    "RuleOptimizer",
    "ScheduleFreeAdamWOptimizer",
    "SgdOptimizer",
    "Slot",
    "StormOptimizer",
    "WeightDecayBuilder",
    "WngradOptimizer",
    "YellowFinOptimizer",
    "add_weight_decay",
    "build",
    "build_adadelta",
    "build_adagrad",
    "build_adam",
    "build_adamw",
    "build_decay_adagrad",
    "build_fp16_sgd",
    "build_ftrl",
    "build_gftrl",
    "build_lamb",
    "build_lion",
    "build_multi_precision_sgd",
    "build_muon",
    "build_rms_prop",
    "build_schedule_free_adamw",
    "build_sgd",
    "build_storm",
    "build_wngrad",
    "build_yellowfin",
    "get_lr_injection",
    "get_param_device",
    "reset_optimizer_instance_count",
    "set_lr_injection",
    "update_rule",
]

OPTIMIZERS: dict[str, type[Optimizer]] = {
    each.__name__: each
    for each in (
        AdadeltaOptimizer,
        AdagradOptimizer,
        AdamOptimizer,
        AdamWOptimizer,
        DecayAdagradOptimizer,
        Frozen,
        FtrlOptimizer,
        GFtrlOptimizer,
        LambOptimizer,
        LionOptimizer,
        MultiPrecisionSgdOptimizer,
        MuonOptimizer,
        RmsPropOptimizer,
        ScheduleFreeAdamWOptimizer,
        SgdOptimizer,
        StormOptimizer,
        WngradOptimizer,
        YellowFinOptimizer,
    )
}
"""The built-in optimizers, by the names of their classes."""
