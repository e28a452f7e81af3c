"""Caffe2's adaptive update operators. All but FTRL add `lr * step`, so the rate that they are given is negative.

Each sparse form applies repeated indices one after another, unless `dedup` merges them first.
"""

from __future__ import annotations

import math

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.registry import operator
from netbuilder.ops.updates import adaptive_rules as rules
from netbuilder.ops.updates.apply import Dedup, apply_rule, checked_ids, iteration_of, touched_rows

Outputs = tuple[Tensor, ...]


@operator("Adagrad", outputs=2, differentiable=False)
def adagrad(
    param: Tensor, moment: Tensor, grad: Tensor, lr: Tensor,
    *, epsilon: float = 1e-5, decay: float = 1.0, weight_decay: float = 0.0,
) -> Outputs:  # fmt: skip
    """Adagrad. Outputs: the parameter, the sum of squares, and optionally each element's rate and step."""
    slots = {"squared_sum": moment}
    new = apply_rule(rules.adagrad, param, grad, -lr, slots, epsilon=epsilon, decay=decay, weight_decay=weight_decay)
    return *new.state, -new.reports["rate"], -new.reports["step"]


@operator("SparseAdagrad", outputs=2, differentiable=False, ragged=(2, 3), refused={"decay": 1})
def sparse_adagrad(
    param: Tensor, moment: Tensor, indices: Tensor, grad: Tensor, lr: Tensor,
    *, epsilon: float = 1e-5, weight_decay: float = 0.0, dedup: Dedup = "",
) -> Outputs:  # fmt: skip
    """`Adagrad` on the rows `indices`."""
    rows, slots = touched_rows(param, indices, grad, dedup), {"squared_sum": moment}
    return apply_rule(rules.adagrad, param, rows, -lr, slots, epsilon=epsilon, weight_decay=weight_decay).state


@operator("RowWiseSparseAdagrad", outputs=2, differentiable=False, ragged=(2, 3))
def row_wise_sparse_adagrad(
    param: Tensor, moment: Tensor, indices: Tensor, grad: Tensor, lr: Tensor, counter: Tensor | None = None,
    *, epsilon: float = 1e-5, weight_decay: float = 0.0, counter_halflife: int = -1, dedup: Dedup = "",
) -> Outputs:  # fmt: skip
    """`SparseAdagrad` with one sum of squares for each row. `counter` comes from `RowWiseCounter`."""
    if counter_halflife > 0 and counter is None:
        raise ArgumentError("counter_halflife needs the counter as a sixth input")
    rows = touched_rows(param, indices, grad, dedup)
    slots = {"avg_squared_sum": moment} | ({} if counter is None else {"update_counter": counter})
    settings = {"epsilon": epsilon, "weight_decay": weight_decay, "counter_halflife": counter_halflife}
    return apply_rule(rules.row_wise_adagrad, param, rows, -lr, slots, None, **settings).state[:2]


@operator("RowWiseCounter", outputs=2, differentiable=False, ragged=(2,))
def row_wise_counter(
    previous: Tensor, counter: Tensor, indices: Tensor, iteration: Tensor,
    *, counter_halflife: int = -1, dedup: Dedup = "",
) -> Outputs:  # fmt: skip
    """When each row was last touched, and a count of its touches that halves every `counter_halflife` iterations."""
    if counter_halflife <= 0:
        return previous, counter
    if previous.size != counter.size or counter.shape[:1] != (counter.size,) or counter.dtype.kind != "f":
        raise ShapeError(
            f"a {counter.dtype} counter of {counter.shape} does not go with iterations of {previous.shape}"
        )
    ids, now = checked_ids(counter, indices), iteration_of(iteration).astype(previous.dtype)
    if dedup:
        ids = g.where(g.equal(g.first_occurrence(ids), g.arange(ids.size)), ids, -1)

    def touch(then: Tensor, count: Tensor) -> list[Tensor]:
        gap = g.maximum(now - then, 0).astype(count.dtype)
        return [g.maximum(now, then), 1 + g.exp(gap * (-math.log(2) / counter_halflife)) * count]

    latest, count = g.update_rows([previous.reshape(counter.shape), counter], ids, [], touch)
    return latest.reshape(previous.shape), count


@operator("DecayAdagrad", outputs=3, differentiable=False, ignored=("beta2",))
def decay_adagrad(
    param: Tensor, moment1: Tensor, moment2: Tensor, grad: Tensor, lr: Tensor, iteration: Tensor,
    *, beta1: float = 0.9, epsilon: float = 1e-5, weight_decay: float = 0.0, bias_correction_first: bool = True,
) -> Outputs:  # fmt: skip
    """Adagrad with momentum and decoupled weight decay."""
    return apply_rule(
        rules.decay_adagrad, param, grad, -lr, {"first_mo1ment": moment1, "second_moment": moment2}, _step(iteration),
        beta1=beta1, epsilon=epsilon, weight_decay=weight_decay, bias_correction_first=bias_correction_first,
    ).state  # fmt: skip


@operator("Adadelta", outputs=3, differentiable=False)
def adadelta(
    param: Tensor, moment: Tensor, moment_delta: Tensor, grad: Tensor | g.Rows, lr: Tensor,
    *, epsilon: float = 1e-5, decay: float = 0.95,
) -> Outputs:  # fmt: skip
    """Adadelta. Outputs: the parameter, and the mean squares of the gradients and of the steps."""
    slots = {"squared_moment": moment, "squared_moment_update": moment_delta}
    return apply_rule(rules.adadelta, param, grad, -lr, slots, epsilon=epsilon, decay=decay).state


@operator("SparseAdadelta", outputs=3, differentiable=False, ragged=(3, 4))
def sparse_adadelta(
    param: Tensor, moment: Tensor, moment_delta: Tensor, indices: Tensor, grad: Tensor, lr: Tensor,
    *, epsilon: float = 1e-5, decay: float = 0.95, dedup: Dedup = "",
) -> Outputs:  # fmt: skip
    """`Adadelta` on the rows `indices`."""
    rows = touched_rows(param, indices, grad, dedup)
    return adadelta(param, moment, moment_delta, rows, lr, epsilon=epsilon, decay=decay)


@operator("Wngrad", outputs=2, differentiable=False)
def wngrad(param: Tensor, moment: Tensor, grad: Tensor, lr: Tensor, *, epsilon: float = 1e-5) -> Outputs:
    """WNGrad. Outputs: the parameter, its divisor, and optionally the rate and the step."""
    new = apply_rule(rules.wngrad, param, grad, -lr, {"moment": moment}, epsilon=epsilon)
    return *new.state, -new.reports["rate"].reshape(moment.shape), -new.reports["step"]


@operator("SparseWngrad", outputs=2, differentiable=False, ragged=(2, 3))
def sparse_wngrad(
    param: Tensor, moment: Tensor, indices: Tensor, grad: Tensor, lr: Tensor,
    *, epsilon: float = 1e-5, dedup: Dedup = "",
) -> Outputs:  # fmt: skip
    """`Wngrad` on the rows `indices`."""
    rows = touched_rows(param, indices, grad, dedup)
    return apply_rule(rules.wngrad, param, rows, -lr, {"moment": moment}, epsilon=epsilon, sparse=True).state


@operator("Storm", outputs=3, differentiable=False)
def storm(
    param: Tensor, moment: Tensor, squares: Tensor, grad: Tensor | g.Rows, lr: Tensor,
    *, momentum: float = 10.0, beta: float = 0.1,
) -> Outputs:  # fmt: skip
    """STORM. Outputs: the parameter, its momentum, and the sum of squared gradient norms."""
    slots = {"moment": moment, "grad_sq_sum": squares}
    return apply_rule(rules.storm, param, grad, -lr, slots, momentum=momentum, beta=beta).state


@operator("SparseStorm", outputs=3, differentiable=False, ragged=(3, 4))
def sparse_storm(
    param: Tensor, moment: Tensor, squares: Tensor, grad: Tensor, indices: Tensor, lr: Tensor,
    *, momentum: float = 10.0, beta: float = 0.1, dedup: Dedup = "",
) -> Outputs:  # fmt: skip
    """`Storm` on the rows `indices`."""
    rows = touched_rows(param, indices, grad, dedup)
    return storm(param, moment, squares, rows, lr, momentum=momentum, beta=beta)


@operator("Adam", outputs=3, differentiable=False)
def adam(
    param: Tensor, moment1: Tensor, moment2: Tensor, grad: Tensor, lr: Tensor, iteration: Tensor,
    *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-5,
) -> Outputs:  # fmt: skip
    """Adam at the step `iteration + 1`. Outputs: the parameter, both moments, and optionally the step's direction."""
    slots = {"first_moment": moment1, "second_moment": moment2}
    new = apply_rule(rules.adam, param, grad, -lr, slots, _step(iteration), beta1=beta1, beta2=beta2, epsilon=epsilon)
    return *new.state, new.reports["direction"].reshape(grad.shape)


@operator("SparseAdam", outputs=3, differentiable=False, ragged=(3, 4))
def sparse_adam(
    param: Tensor, moment1: Tensor, moment2: Tensor, indices: Tensor, grad: Tensor, lr: Tensor, iteration: Tensor,
    *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-5, enableRAdam: bool = False,
    dedup: Dedup = "",
) -> Outputs:  # fmt: skip
    """`Adam`, or rectified Adam, on the rows `indices`."""
    rule, rows = rules.rectified_adam if enableRAdam else rules.adam, touched_rows(param, indices, grad, dedup)
    slots = {"first_moment": moment1, "second_moment": moment2}
    new = apply_rule(rule, param, rows, -lr, slots, _step(iteration), beta1=beta1, beta2=beta2, epsilon=epsilon)
    return *new.state, new.reports["direction"].reshape(grad.shape)


@operator("RowWiseSparseAdam", outputs=3, differentiable=False, ragged=(3, 4))
def row_wise_sparse_adam(
    param: Tensor, moment1: Tensor, moment2: Tensor, indices: Tensor, grad: Tensor, lr: Tensor, iteration: Tensor,
    *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-5, dedup: Dedup = "",
) -> Outputs:  # fmt: skip
    """`SparseAdam` with one second moment for each row."""
    rows, slots = touched_rows(param, indices, grad, dedup), {"first_moment": moment1, "avg_second_moment": moment2}
    new = apply_rule(
        rules.adam, param, rows, -lr, slots, _step(iteration), beta1=beta1, beta2=beta2, epsilon=epsilon, rowWise=True
    )
    return *new.state, new.reports["direction"].reshape(grad.shape)


@operator("SmartDecaySparseAdam", outputs=4, differentiable=False, ragged=(4, 5))
def smart_decay_sparse_adam(
    param: Tensor, moment1: Tensor, moment2: Tensor, last_seen: Tensor,
    indices: Tensor, grad: Tensor, lr: Tensor, iteration: Tensor,
    *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-5, dedup: Dedup = "",
) -> Outputs:  # fmt: skip
    """`SparseAdam` whose rows catch up with the steps that they missed."""
    rows = touched_rows(param, indices, grad, dedup)
    slots = {"first_moment": moment1, "second_moment": moment2, "last_seen": last_seen}
    return apply_rule(
        rules.smart_decay_adam, param, rows, -lr, slots, _step(iteration), beta1=beta1, beta2=beta2, epsilon=epsilon
    ).state


@operator("Ftrl", outputs=2, differentiable=False)
def ftrl(
    param: Tensor, sums: Tensor, grad: Tensor | g.Rows, rate: Tensor | None = None,
    *, alpha: float = 0.005, beta: float = 1.0, lambda1: float = 0.001, lambda2: float = 0.001,
) -> Outputs:  # fmt: skip
    """FTRL-Proximal. `sums` interleaves n and z. The rate, which is positive, is the last input or else `alpha`."""
    lr = g.constant(alpha, np.float64) if rate is None else rate
    return apply_rule(rules.ftrl, param, grad, lr, {"ftrl_nz": sums}, beta=beta, lambda1=lambda1, lambda2=lambda2).state


@operator("SparseFtrl", outputs=2, differentiable=False, ragged=(2, 3))
def sparse_ftrl(
    param: Tensor, sums: Tensor, indices: Tensor, grad: Tensor, rate: Tensor | None = None,
    *, alpha: float = 0.005, beta: float = 1.0, lambda1: float = 0.001, lambda2: float = 0.001,
    dedup: Dedup = "",
) -> Outputs:  # fmt: skip
    """`Ftrl` on the rows `indices`."""
    rows = touched_rows(param, indices, grad, dedup)
    # Each element counts as a row of its own, whose slot is one pair.
    width = math.prod(param.shape[1:])
    places = rows.indices.astype(np.int64)[:, None] * width + g.arange(width, np.int64)
    elements = g.Rows(places.reshape(places.size), rows.values.reshape(places.size))
    flat = param.reshape(param.size)
    flat, sums = ftrl(flat, sums, elements, rate, alpha=alpha, beta=beta, lambda1=lambda1, lambda2=lambda2)
    return flat.reshape(param.shape), sums


@operator("GFtrl", outputs=2, differentiable=False)
def group_ftrl(
    param: Tensor, sums: Tensor, grad: Tensor, rate: Tensor | None = None,
    *, alpha: float = 0.005, beta: float = 1.0, lambda1: float = 0.001, lambda2: float = 0.001,
) -> Outputs:  # fmt: skip
    """`Ftrl` with a group lasso over each column of the parameter."""
    lr, slots = g.constant(alpha, np.float64) if rate is None else rate, {"gftrl_nz": sums}
    return apply_rule(rules.group_ftrl, param, grad, lr, slots, beta=beta, lambda1=lambda1, lambda2=lambda2).state


def _step(iteration: Tensor) -> Tensor:
    """Caffe2 adds one to a counter that has already risen, so an optimizer's first step has the number 2."""
    return iteration_of(iteration) + 1
