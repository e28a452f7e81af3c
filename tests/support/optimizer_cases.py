"""Ten steps of each optimizer, each rate policy, each regularizer and the update operators, on fixed numbers.

The same functions run on netbuilder in the tests and on real Caffe2 to record the expected values::

    /path/to/caffe2/python tests/support/optimizer_cases.py
"""

from __future__ import annotations

import importlib
import pathlib
import types

import numpy as np

RECORDED = pathlib.Path(__file__).parent.parent / "optimizer" / "caffe2_results.npz"
STEPS, ROWS, COLUMNS = 10, 5, 3

STEP_POLICY = {"policy": "step", "stepsize": 3, "gamma": 0.5}
CLIPPED = {"max_gradient_norm": 4.0}
# Each entry: the build function, its arguments, and the kinds of gradient, d for dense and s for sparse.
_OPTIMIZERS = [
    ("sgd", {}, "ds"),
    ("sgd", {"momentum": 0.9}, "ds"),
    ("sgd", {"momentum": 0.7, "nesterov": False, **STEP_POLICY}, "ds"),
    ("sgd", {"momentum": 0.9, "sparse_dedup_aggregator": "sum"}, "s"),
    ("sgd", {"sparse_dedup_aggregator": "mean"}, "s"),
    ("sgd", {"lars": 0.5}, "d"),
    ("sgd", {"lars": 0.1, "momentum": 0.5, **CLIPPED}, "d"),
    ("sgd", {"allow_lr_injection": True, **CLIPPED}, "ds"),
    ("sgd", {"iter_val": 4, **STEP_POLICY}, "d"),
    ("multi_precision_sgd", {"momentum": 0.5}, "d"),
    ("adagrad", {}, "ds"),
    ("adagrad", {"epsilon": 0.3, "weight_decay": 0.2, **STEP_POLICY}, "ds"),
    ("adagrad", {"decay": 0.8, "output_effective_lr_and_update": True}, "d"),
    ("adagrad", {"weight_decay": 0.2, "output_effective_lr": True}, "d"),
    ("adagrad", {"lars": 0.5, **CLIPPED}, "d"),
    ("adagrad", {"sparse_dedup_aggregator": "sum"}, "s"),
    ("adagrad", {"weight_scale": types.SimpleNamespace(scale=0.5, stepsize=3, to_aux=True, upper_bound_iter=8)}, "d"),
    ("adagrad", {"rowWise": True}, "s"),
    ("adagrad", {"rowWise": True, "epsilon": 0.2, "weight_decay": 0.2, "sparse_dedup_aggregator": "mean"}, "s"),
    ("adagrad", {"rowWise": True, "weight_decay": 0.2, "counter_halflife": 3}, "s"),
    ("adagrad", {"rowWise": True, "weight_decay": 0.2, "counter_halflife": 3, "sparse_dedup_aggregator": "sum"}, "s"),
    ("adam", {}, "ds"),
    ("adam", {"beta1": 0.5, "beta2": 0.8, "epsilon": 0.1, **STEP_POLICY, **CLIPPED}, "ds"),
    ("adam", {"beta1": 0.0, "sparse_dedup_aggregator": "sum"}, "ds"),
    ("adam", {"rowWise": True, "beta2": 0.9}, "s"),
    ("adam", {"enableRAdam": True, "beta2": 0.9, "epsilon": 0.1}, "ds"),
    ("adam", {"enableRAdam": True}, "s"),
    ("adam", {"use_smart_decay": True, "beta2": 0.9}, "s"),
    ("adam", {"use_smart_decay": True, "beta1": 0.0}, "s"),
    ("adam", {"use_lr_adaption": True}, "d"),
    ("adam", {"use_lr_adaption": True, "lr_alpha": 0.002, "normalized_lr_adaption": False}, "d"),
    ("decay_adagrad", {}, "ds"),
    ("decay_adagrad", {"beta1": 0.8, "epsilon": 0.01, "weight_decay": 0.2}, "ds"),
    ("decay_adagrad", {"beta1": 0.8, "bias_correction_first": False}, "d"),
    ("rms_prop", {}, "d"),
    ("rms_prop", {"decay": 0.5, "epsilon": 0.1, **STEP_POLICY, **CLIPPED}, "d"),
    ("adadelta", {}, "ds"),
    ("adadelta", {"decay": 0.5, "epsilon": 0.1, "sparse_dedup_aggregator": "sum", **STEP_POLICY}, "ds"),
    ("wngrad", {}, "ds"),
    ("wngrad", {"moment_init": 2.0, "epsilon": 0.5, "sparse_dedup_aggregator": "sum"}, "ds"),
    ("wngrad", {"moment_init": 2.0, "lars": 0.5, "output_effective_lr_and_update": True}, "d"),
    ("storm", {}, "ds"),
    ("storm", {"momentum": 100.0, "beta": 2.0, "grad_sq_init": 1.0, "sparse_dedup_aggregator": "sum"}, "ds"),
    ("storm", {"lars": 0.5}, "d"),
    ("ftrl", {"lambda1": 0.0, "lambda2": 0.0}, "ds"),
    ("ftrl", {"beta": 0.5, "lambda1": 2.0, "lambda2": 0.3}, "ds"),
    ("ftrl", {"lambda1": 0.5, "lambda2": 0.0, "sparse_dedup_aggregator": "sum"}, "s"),
    ("gftrl", {"lambda1": 0.0, "lambda2": 0.0}, "d"),
    ("gftrl", {"beta": 0.5, "lambda1": 3.0, "lambda2": 0.3}, "d"),
    ("yellowfin", {}, "d"),
    ("yellowfin", {"mu": 0.5, "beta": 0.8, "curv_win_width": 4}, "d"),
    ("yellowfin", {"beta": 0.8, "zero_debias": False, "epsilon": 0.01}, "d"),
]
WARMUP = {"start_warmup_multiplier": 0.2, "constant_warmup_num_iter": 3, "linear_warmup_num_iter": 5}
_POLICIES = [
    ("fixed", {}),
    ("step", {"stepsize": 4, "gamma": 0.7}),
    ("exp", {"gamma": 0.9}),
    ("inv", {"gamma": 0.3, "power": 0.75}),
    ("poly", {"max_iter": 50, "power": 1.5}),
    ("gate", {"num_iter": 5, "multiplier_1": 0.3, "multiplier_2": 2.0}),
    ("gate", {"num_iter": 5}),
    ("alter", {"active_period": 3, "inactive_period": 2}),
    ("alter", {"active_period": 3, "inactive_period": 2, "active_first": False}),
    ("slope", {"num_iter_1": 4, "multiplier_1": 2.0, "num_iter_2": 14, "multiplier_2": 0.5}),
    ("linearWarmup", {"num_iter": 7}),
    ("linearWarmup", {"num_iter": 7, "start_multiplier": 0.2}),
    ("constantWarmup", {"num_iter": 7}),
    ("constantWarmup", {"num_iter": 7, "multiplier": 0.2}),
    ("pieceWarmup", {"m1": 0.1, "n1": 3, "m2": 0.4, "n2": 9, "m3": 0.9}),
    ("pieceWarmup", {"n1": 3, "n2": 9}),
    ("constantThenLinearWarmup", WARMUP),
    ("constantThenLinearWarmup", {}),
    ("hill", {"num_iter": 6, "start_multiplier": 0.1, "gamma": 0.2, "power": 1.5, "end_multiplier": 0.15}),
    ("cyclical", {"stepsize": 4, "max_lr": 0.9}),
    ("cyclical", {"stepsize": 3, "max_lr": 0.9, "decay": 0.5}),
    ("cosine", {}),
    ("cosine", {"min_lr": 0.1, "max_lr": 0.9, "period": 7, "lr_shrink": 0.8}),
    ("cosine", {"period": 3, "t_mult": 2.0}),
    ("compositeCyclical", {**WARMUP, "cyclical_max_lr": 0.9, "cyclical_step_size": 3, "cyclical_decay": 0.5}),
    ("compositeCosine", WARMUP),
    ("compositeCosine", {**WARMUP, "cosine_min_lr": 0.1, "cosine_max_lr": 0.9, "cosine_period": 5,
                         "cosine_t_mult": 2.0, "cosine_lr_shrink": 0.7}),
    ("composite", {"sub_policy_num_iters": [5, 9, 4], "sub_policy_0_policy": "linearWarmup", "sub_policy_0_num_iter": 4,
                   "sub_policy_1_policy": "exp", "sub_policy_1_gamma": 0.9, "sub_policy_1_lr_scale": 1.5,
                   "sub_policy_2_policy": "step", "sub_policy_2_gamma": 0.5, "sub_policy_2_stepsize": 10}),
]  # fmt: skip
_REGULARIZERS = [
    ("L1Norm", {"reg_lambda": 0.3}),
    ("L2Norm", {"reg_lambda": 0.3}),
    ("LpNorm", {"reg_lambda": 0.3}),
    ("LpNorm", {"reg_lambda": 0.3, "p_value": 1.5}),
    ("L0ApproxNorm", {"reg_lambda": 0.3, "alpha": 2.2}),
    ("L0ApproxNorm", {"reg_lambda": 0.3, "alpha": 2.2, "budget": 1}),
    ("L1NormTrimmed", {"reg_lambda": 0.3, "k": 2}),
    ("ElasticNet", {"l1": 0.3, "l2": 0.2}),
    ("ElasticNetL1NormTrimmed", {"l1": 0.3, "l2": 0.2, "k": 1}),
    ("GroupL1Norm", {"reg_lambda": 0.3, "groups": [1, 2]}),
    ("GroupL1Norm", {"reg_lambda": 0.3, "groups": [2, 1], "stabilizing_val": 0.5}),
    ("LogBarrier", {"reg_lambda": 0.3}),
    ("LogBarrier", {"reg_lambda": 0.3, "discount_policy": "exp", "discount_options": {"gamma": 0.5}}),
    ("BoundedGradientProjection", {"lb": -0.5, "ub": 0.4, "left_open": True, "epsilon": 0.1}),
    ("BoundedGradientProjection", {"ub": 0.4, "right_open": True, "epsilon": 0.1}),
    ("MaxNorm", {"norm": 1.2}),
    ("ConstantNorm", {"norm": 1.2}),
    ("SparseL1Norm", {"reg_lambda": 0.3}),
    ("SparseL2Norm", {"reg_lambda": 0.3}),
]
# Operators as hand-written loops call them, with their own defaults. Inputs are named by the keys of `_blobs`.
_OPERATORS = [
    ("WeightedSum", "w one g lr m lr", "w", {}),
    ("ScatterWeightedSum", "w lr ids rows one rows lr", "w", {}),
    ("MomentumSGD", "g m lr", "g m", {"momentum": 0.8}),
    ("MomentumSGD", "g m lr", "g m", {"momentum": 0.8, "nesterov": 1}),
    ("MomentumSGDUpdate", "g m lr w", "g m w", {}),
    ("MomentumSGDUpdate", "g m lr w", "g m w", {"momentum": 0.8, "nesterov": 1}),
    ("SparseMomentumSGDUpdate", "rows m lr w unique", "rows m w", {"momentum": 0.8, "nesterov": 1}),
    ("RmsProp", "g v m lr", "g v m", {}),
    ("RmsProp", "g v m lr", "g v m", {"decay": 0.6, "momentum": 0.5, "epsilon": 0.1}),
    ("Adam", "w m v g lr iter", "w m v out", {}),
    ("SparseAdam", "w m v unique rows lr iter", "w m v out", {}),
    ("SparseAdam", "w m v unique rows lr iter", "w m v out", {"enableRAdam": True, "beta2": 0.9}),
    ("RowWiseSparseAdam", "w m per_row unique rows lr iter", "w m per_row out", {}),
    ("Adagrad", "w v g lr", "w v", {}),
    ("SparseAdagrad", "w v ids rows lr", "w v", {}),
    ("RowWiseSparseAdagrad", "w per_row ids rows lr", "w per_row", {}),
    ("DecayAdagrad", "w m v g lr iter", "w m v", {}),
    ("Adadelta", "w v v2 g lr", "w v v2", {}),
    ("Wngrad", "w one g lr", "w one", {}),
    ("Storm", "w m one g lr", "w m one", {}),
    ("Ftrl", "w nz g", "w nz", {}),
    ("SparseFtrl", "w nz ids rows", "w nz", {"alpha": 0.5}),
    ("GFtrl", "w nz g", "w nz", {}),
    ("Lars", "w g lr one one", "out", {}),
    ("Lars", "w g lr lr one", "out", {"offset": 0.1, "lr_min": 0.9}),
    ("LearningRateAdaption", "lr g m", "out", {}),
    ("LearningRateAdaption", "lr g m", "out", {"lr_alpha": 0.3, "normalized_lr_adaption": False}),
    ("Iter", "iter", "iter", {}),
    ("ClipTensorByScaling", "g one", "out", {"threshold": 0.4}),
    ("ClipTensorByScaling", "g one lr", "out", {"threshold": 9.0}),
    ("WeightScale", "w iter", "w", {"stepsize": 4, "upper_bound_iter": 100, "scale": 0.5}),
    ("WeightScale", "w iter", "w", {"stepsize": 7, "upper_bound_iter": 100, "scale": 0.5}),
    ("WeightScale", "w iter", "w", {"stepsize": 4, "upper_bound_iter": 8, "scale": 0.5}),
    ("WeightScale", "w iter", "w", {"stepsize": 4, "upper_bound_iter": 7, "scale": 0.5}),
]


def library(package: str) -> types.SimpleNamespace:
    names = ("core", "model_helper", "optimizer", "regularizer", "workspace")
    return types.SimpleNamespace(**{name: importlib.import_module(f"{package}.{name}") for name in names})


def _blobs() -> dict:
    random = np.random.RandomState(0)
    normal = {name: random.randn(ROWS, COLUMNS) for name in ("w", "g", "m")}
    positive = {name: random.rand(ROWS, COLUMNS) * 1e-2 for name in ("v", "v2")}
    others = {"rows": random.randn(4, COLUMNS), "per_row": random.rand(ROWS), "nz": random.rand(ROWS, COLUMNS, 2)}
    floats = {**normal, **positive, **others, "one": np.ones(1), "lr": np.full(1, 0.25)}
    return {
        **{name: value.astype(np.float32) for name, value in floats.items()},
        "ids": np.array([3, 0, 3, 1], np.int32),
        "unique": np.array([3, 0, 4, 1], np.int64),
        "iter": np.array([7], np.int64),
    }


def run_optimizer(lib: types.SimpleNamespace, name: str, arguments: dict, sparse: bool) -> dict:
    """Fit two parameters to changing targets; returns them and their slots after ten steps."""
    lib.workspace.ResetWorkspace()
    random = np.random.RandomState(1)
    model, losses = lib.model_helper.ModelHelper("case"), []
    for param in ("a", "b"):
        values = random.randn(ROWS * COLUMNS).astype(np.float32)
        blob = model.param_init_net.GivenTensorFill([], param, shape=[ROWS, COLUMNS], values=values)
        model.AddParameter(blob)
        read = model.net.Gather([blob, "ids"], param + "_rows") if sparse else blob
        losses.append(model.net.SquaredL2Distance([read, "target"], param + "_loss"))
    model.AddGradientOperators(losses)
    build = getattr(lib.optimizer, "build_" + name)
    built = build(model, engine="", alpha=0.5, **arguments) if "ftrl" in name else build(model, 0.1, **arguments)
    lib.workspace.RunNetOnce(model.param_init_net)
    if arguments.get("allow_lr_injection"):
        lib.optimizer.set_lr_injection(0.5)
    for step in range(STEPS):
        ids = random.randint(ROWS, size=3).astype(np.int32)
        lib.workspace.FeedBlob("ids", np.append(ids, ids[0]))
        lib.workspace.FeedBlob("target", random.randn(4 if sparse else ROWS, COLUMNS).astype(np.float32))
        if step == 0:
            lib.workspace.CreateNet(model.net, overwrite=True)
        lib.workspace.RunNet(model.net)
    extras = [blob for blob in ("a_effective_lr", "a_update") if lib.workspace.HasBlob(blob)]
    slots = [str(blob) for blob in built.get_auxiliary_parameters().local if str(blob).startswith("a_")]
    return {blob: lib.workspace.FetchBlob(blob) for blob in ["a", "b", *slots, *extras]}


def run_policy(lib: types.SimpleNamespace, policy: str, arguments: dict) -> dict:
    lib.workspace.ResetWorkspace()
    net = lib.core.Net("rate")
    net.LearningRate("iter", "lr", base_lr=-0.3, policy=policy, **arguments)
    rates = []
    for iteration in range(1, 40):
        lib.workspace.FeedBlob("iter", np.array([iteration], np.int64))
        if iteration == 1:
            lib.workspace.CreateNet(net)
        lib.workspace.RunNet(net)
        rates.append(lib.workspace.FetchBlob("lr"))
    return {"rates": np.array(rates)}


def run_regularizer(lib: types.SimpleNamespace, name: str, arguments: dict) -> dict:
    """The penalty, its gradient, and the parameter after a projection of some rows."""
    lib.workspace.ResetWorkspace()
    blobs = _blobs()
    for blob in ("w", "ids", "rows"):
        lib.workspace.FeedBlob(blob, blobs[blob])
    net, init_net, param = lib.core.Net("net"), lib.core.Net("init"), lib.core.BlobReference("w")
    regularizer, wanted = getattr(lib.regularizer, name)(**arguments), {"w": param}
    penalty = regularizer(net, init_net, param, by="on_loss")
    if penalty is not None:
        wanted.update(penalty=penalty, gradient=net.AddGradientOperators([penalty])[param])
    touched = lib.core.GradientSlice(lib.core.BlobReference("ids"), lib.core.BlobReference("rows"))
    regularizer(net, init_net, param, touched, by="after_optimizer")
    lib.workspace.RunNetOnce(init_net)
    lib.workspace.RunNetOnce(net)
    return {key: lib.workspace.FetchBlob(blob) for key, blob in wanted.items()}


def run_operator(lib: types.SimpleNamespace, name: str, inputs: str, outputs: str, arguments: dict) -> dict:
    lib.workspace.ResetWorkspace()
    for blob, value in _blobs().items():
        lib.workspace.FeedBlob(blob, value)
    lib.workspace.RunOperatorOnce(lib.core.CreateOperator(name, inputs.split(), outputs.split(), **arguments))
    return {blob: lib.workspace.FetchBlob(blob) for blob in outputs.split()}


def _label(*words: str, **arguments: object) -> str:
    return "-".join([*words, *(f"{key}={value}" for key, value in arguments.items())]).replace(" ", "")


CASES = {
    **{
        _label(name, {"d": "dense", "s": "sparse"}[kind], **arguments): (run_optimizer, name, arguments, kind == "s")
        for name, arguments, kinds in _OPTIMIZERS
        for kind in kinds
    },
    **{_label("policy", name, **arguments): (run_policy, name, arguments) for name, arguments in _POLICIES},
    **{_label(name, **arguments): (run_regularizer, name, arguments) for name, arguments in _REGULARIZERS},
    **{_label(case[0], str(len(case[1].split())), **case[3]): (run_operator, *case) for case in _OPERATORS},
}


def run(lib: types.SimpleNamespace, label: str) -> dict:
    function, *arguments = CASES[label]
    return function(lib, *arguments)


if __name__ == "__main__":
    caffe2 = library("caffe2.python")
    np.savez_compressed(
        RECORDED, **{f"{label}|{blob}": value for label in CASES for blob, value in run(caffe2, label).items()}
    )
