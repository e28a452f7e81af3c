"""`build_sgd` and its kin: `build` with a new optimizer of one class as the fallback."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeVar

from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.optimizer import adaptive, descent, modern
from netbuilder.optimizer.fallback import Fallback, build
from netbuilder.optimizer.settings import require_engine_name, takes_synonyms, warn

Built = TypeVar("Built", covariant=True)


class _Builder(Protocol[Built]):
    def __call__(
        self,
        model: ModelHelper,
        base_learning_rate: float,
        max_gradient_norm: float | None = None,
        allow_lr_injection: bool = False,
        **kwargs: Any,
    ) -> Built: ...


def _builder(name: str, optimizer_class: Callable[..., Fallback]) -> _Builder[Fallback]:
    def build_with(
        model: ModelHelper,
        base_learning_rate: float,
        max_gradient_norm: float | None = None,
        allow_lr_injection: bool = False,
        **kwargs: Any,
    ) -> Fallback:
        return build(model, optimizer_class(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)

    build_with.__name__ = build_with.__qualname__ = name
    build_with.__doc__ = f"`build` with `{optimizer_class.__name__}(base_learning_rate, **kwargs)` as the fallback."
    return takes_synonyms(build_with)


build_sgd = _builder("build_sgd", descent.SgdOptimizer)
build_multi_precision_sgd = _builder("build_multi_precision_sgd", descent.MultiPrecisionSgdOptimizer)
build_rms_prop = _builder("build_rms_prop", descent.RmsPropOptimizer)
build_adam = _builder("build_adam", adaptive.AdamOptimizer)
build_decay_adagrad = _builder("build_decay_adagrad", adaptive.DecayAdagradOptimizer)
build_adamw = _builder("build_adamw", modern.AdamWOptimizer)
build_lamb = _builder("build_lamb", modern.LambOptimizer)
build_lion = _builder("build_lion", modern.LionOptimizer)
build_muon = _builder("build_muon", modern.MuonOptimizer)
build_schedule_free_adamw = _builder("build_schedule_free_adamw", modern.ScheduleFreeAdamWOptimizer)


@takes_synonyms
def build_adagrad(
    model: ModelHelper,
    base_learning_rate: float,
    parameters: Any = None,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> adaptive.AdagradOptimizer:
    """`build` with `AdagradOptimizer(base_learning_rate, **kwargs)` as the fallback."""
    _warn_of(parameters)
    return build(model, adaptive.AdagradOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


@takes_synonyms
def build_adadelta(
    model: ModelHelper,
    base_learning_rate: float,
    parameters: Any = None,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> adaptive.AdadeltaOptimizer:
    """`build` with `AdadeltaOptimizer(base_learning_rate, **kwargs)` as the fallback."""
    _warn_of(parameters)
    return build(model, adaptive.AdadeltaOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


@takes_synonyms
def build_wngrad(
    model: ModelHelper,
    base_learning_rate: float,
    parameters: Any = None,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> adaptive.WngradOptimizer:
    """`build` with `WngradOptimizer(base_learning_rate, **kwargs)` as the fallback."""
    _warn_of(parameters)
    return build(model, adaptive.WngradOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


@takes_synonyms
def build_storm(
    model: ModelHelper,
    base_learning_rate: float,
    parameters: Any = None,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> adaptive.StormOptimizer:
    """`build` with `StormOptimizer(base_learning_rate, **kwargs)` as the fallback."""
    _warn_of(parameters)
    return build(model, adaptive.StormOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


def build_ftrl(
    model: ModelHelper,
    engine: str | None = "",
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> adaptive.FtrlOptimizer:
    """`build` with `FtrlOptimizer(**kwargs)` as the fallback. Pass the rate as `lr` or `alpha`."""
    require_engine_name("build_ftrl", engine)
    return build(model, adaptive.FtrlOptimizer(**kwargs), max_gradient_norm, allow_lr_injection)


def build_gftrl(
    model: ModelHelper,
    engine: str | None = "",
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> adaptive.GFtrlOptimizer:
    """`build` with `GFtrlOptimizer(**kwargs)` as the fallback. Pass the rate as `lr` or `alpha`."""
    require_engine_name("build_gftrl", engine)
    return build(model, adaptive.GFtrlOptimizer(**kwargs), max_gradient_norm, allow_lr_injection)


@takes_synonyms
def build_yellowfin(
    model: ModelHelper,
    base_learning_rate: float = 0.1,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> descent.YellowFinOptimizer:
    """`build` with `YellowFinOptimizer(base_learning_rate, **kwargs)` as the fallback."""
    return build(model, descent.YellowFinOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


@takes_synonyms
def build_fp16_sgd(model: ModelHelper, base_learning_rate: float, **kwargs: Any) -> NoReturn:
    """Refused: its operators exist only for GPUs."""
    raise ModelError("netbuilder does not train in float16. Use build_sgd, after add_weight_decay.")


def _warn_of(parameters: Any) -> None:
    if parameters is not None:
        warn("As in Caffe2, the argument 'parameters' changes nothing: all are updated. Choose with UseOptimizer.")
