"""Records real Caffe2's outputs and gradients for the operator cases.

Run it from the top of the checkout, with a Python that has PyTorch 1.10.2:

    python -m tests.ops.record_caffe2 [FAMILY ...]
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from caffe2.python import core, workspace

from tests.support.operator_cases import FAMILIES, records
from tests.support.operator_cases.case import Case, seed_for

NO_GRADIENT = ("not implemented", "not call", "GradientRegistry")


def fetch(name: str) -> np.ndarray | None:
    """None for an output that the operator left unset."""
    value = workspace.FetchBlob(name)
    return value if isinstance(value, np.ndarray) else None


def dense(gradient: Any, like: np.ndarray) -> np.ndarray | None:
    if not isinstance(gradient, core.GradientSlice):
        return None if gradient is None else fetch(gradient)
    indices, values = workspace.FetchBlobs(list(gradient))
    total = np.zeros_like(like)
    np.add.at(total, indices, values.reshape(indices.shape + like.shape[1:]))
    return total


def record(case: Case) -> dict[str, Any]:
    workspace.ResetWorkspace()
    inputs = case.inputs()
    for name, value in zip(case.input_names, inputs):  # noqa: B905 (Caffe2 needs Python 3.9)
        workspace.FeedBlob(name, value)
    operator = core.CreateOperator(case.operator, case.input_names, case.output_names, **case.arguments)
    workspace.RunOperatorOnce(operator)
    outputs = [fetch(name) for name in case.output_names]
    result: dict[str, Any] = {"outputs": outputs}
    if case.random or not inputs or not outputs or outputs[case.seeded[0]].dtype.kind != "f":
        return result
    seeds = [f"seed{i}" if i in case.seeded else None for i in range(len(outputs))]
    for i in case.seeded:
        workspace.FeedBlob(seeds[i], seed_for(outputs[i].shape, i).astype(outputs[i].dtype))
    try:
        backward, gradients = core.GradientRegistry.GetGradientForOp(operator, seeds)
        workspace.RunOperatorsOnce(backward)
    except Exception as error:  # Caffe2 raises a bare Exception for an operator without a gradient
        if not any(words in str(error) for words in NO_GRADIENT):
            print(f"no gradient for {case.id}: {str(error)[:150]}")
        return result
    result["gradients"] = [dense(gradient, inputs[i]) for i, gradient in enumerate(gradients)]
    result["sparse"] = [isinstance(gradient, core.GradientSlice) for gradient in gradients]
    return result


def main(families: list[str]) -> None:
    core.GlobalInit(["caffe2", "--caffe2_log_level=2"])
    for family in families:
        results = {}
        for case in FAMILIES[family]:
            try:
                results[case.id] = record(case)
            except RuntimeError as error:
                print(f"Caffe2 refuses {case.id}: {str(error)[:200]}")
        records.write(family, results)


if __name__ == "__main__":
    main(sys.argv[1:] or list(FAMILIES))
