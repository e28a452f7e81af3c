"""Checks gradients against central differences."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import core
from netbuilder.errors import ArgumentError, NetBuilderError
from netbuilder.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from netbuilder.workspace import InferShapesAndTypes, Workspace

__all__ = ["GradientChecker", "GradientMismatchError", "NetGradientChecker", "getGradientForOp"]


class GradientMismatchError(NetBuilderError, AssertionError):
    """Two gradients or outputs that should agree do not."""


def getGradientForOp(op: OperatorDef) -> tuple[list[OperatorDef], list[Any]]:
    """The gradient operators of `op`, for the seeds `<output>_grad`, and the gradient of each input."""
    return core.GradientRegistry.GetGradientForOp(op, [name + "_grad" for name in op.output])


def _dense(ws: Workspace, gradient: Any, like: np.ndarray) -> np.ndarray:
    if not isinstance(gradient, core.GradientSlice):
        return ws.fetch_blob(gradient)
    dense = np.zeros_like(like)
    np.add.at(dense, ws.fetch_blob(gradient.indices), ws.fetch_blob(gradient.values))
    return dense


def _central_differences(loss: Callable[[np.ndarray], float], at: np.ndarray, step: float) -> np.ndarray:
    estimate = np.zeros_like(at)
    for index in np.ndindex(at.shape) if at.dtype.kind == "f" else ():
        above, below = at.copy(), at.copy()
        above[index] += step
        below[index] -= step
        if above[index] == below[index]:
            raise ArgumentError(f"The step {step} is too small to move the {at.dtype} value {at[index]}.")
        estimate[index] = (loss(above) - loss(below)) / (float(above[index]) - float(below[index]))
    return estimate


def _require_close(what: str, actual: np.ndarray, expected: np.ndarray, threshold: float) -> None:
    if actual.shape != expected.shape or not np.allclose(actual, expected, atol=threshold, rtol=threshold):
        raise GradientMismatchError(f"{what} differ by more than {threshold}:\n{actual}\nand\n{expected}")


def _feed(ws: Workspace, values: Iterable[tuple[Any, Any]]) -> None:
    for name, value in values:
        ws.feed_blob(name, value)


class GradientChecker:
    """Checks one operator, with half the sum of its squared outputs as the loss. It leaves all workspaces alone."""

    def __init__(
        self,
        stepsize: float,
        threshold: float,
        device_option: DeviceOption | None = None,
        workspace_name: str = "gradient_check",
        input_device_options: Any = None,
    ) -> None:
        self._stepsize, self._threshold, self._device_option = stepsize, threshold, device_option

    def CheckSimple(
        self,
        op: OperatorDef,
        inputs: Sequence[Any],
        input_to_check: int,
        outputs_with_grads: Sequence[int],
        grad_ops: Sequence[OperatorDef] | None = None,
        input_device_options: Any = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> tuple[bool, np.ndarray, np.ndarray]:
        """Whether the gradient of one input agrees with the estimate, the gradient, and the estimate."""
        op, ws = copy.copy(op), Workspace()
        if self._device_option is not None:
            op.device_option.MergeFrom(self._device_option)
        if not op.device_option.HasField("random_seed"):
            op.device_option.random_seed = 0  # Dropout must keep its mask while the input moves.
        checked, at = op.input[input_to_check], np.array(inputs[input_to_check])
        outputs = [op.output[place] for place in outputs_with_grads]
        seeds = {name: name + "_grad" for name in outputs}
        gradient: Any = checked + "_grad"
        if grad_ops is None:
            grad_ops, gradients = core.GradientRegistry.GetBackwardPass([op], seeds)
            if checked not in gradients:
                raise ArgumentError(f"{op.type} gives its input {checked!r} no gradient.")
            gradient = gradients[checked]

        def loss(value: np.ndarray) -> float:
            _feed(ws, [*zip(op.input, inputs, strict=False), (checked, value)])
            ws.run(op)
            return sum(float(np.square(ws.fetch_blob(name), dtype=np.float64).sum()) for name in outputs) / 2

        estimate = _central_differences(loss, at, self._stepsize)
        loss(at)
        if ensure_outputs_are_inferred:
            self._check_inference(op, inputs, ws)
        _feed(ws, [(seed, ws.fetch_blob(name)) for name, seed in seeds.items()])
        for grad_op in grad_ops:
            ws.run(grad_op)
        found = _dense(ws, gradient, at)
        agrees = found.shape == at.shape and np.allclose(found, estimate, atol=self._threshold, rtol=self._threshold)
        return bool(agrees), found, estimate

    @staticmethod
    def _check_inference(op: OperatorDef, inputs: Sequence[Any], ws: Workspace) -> None:
        fed = Workspace()
        _feed(fed, zip(op.input, inputs, strict=False))
        shapes, _ = InferShapesAndTypes([NetDef(op=[op])], workspace=fed)
        for name in op.output:
            if shapes.get(name) != list(ws.fetch_blob(name).shape):
                raise GradientMismatchError(f"The shape of {name!r} is inferred as {shapes.get(name)}, which is wrong.")


class NetGradientChecker:
    """Checks whole nets on a copy of the current workspace, with the sum of the outputs as the loss."""

    @staticmethod
    def Check(
        net: core.Net,
        outputs_with_grad: Sequence[Any],
        input_values: Mapping[Any, Any],
        input_to_check: Any,
        step_size: float = 0.0001,
        threshold: float = 0.05,
        print_net: bool = True,
    ) -> None:
        """Raise unless the gradient of `input_to_check` agrees with the estimate. `print_net` adds the net to that."""
        forward, both = net.Clone(net.Name()), net.Clone(net.Name())
        forward.Proto().device_option.random_seed = both.Proto().device_option.random_seed = 0
        gradients, ws = both.AddGradientOperators(outputs_with_grad), Workspace()
        ws.store.update(Workspace.current.store)
        if input_to_check not in gradients:
            raise GradientMismatchError(f"The outputs give {str(input_to_check)!r} no gradient.")
        at = np.array(input_values[input_to_check])

        def loss(value: np.ndarray, run: core.Net = forward) -> float:
            _feed(ws, [*input_values.items(), (input_to_check, value)])
            ws.run(run)
            return sum(float(ws.fetch_blob(name).sum(dtype=np.float64)) for name in outputs_with_grad)

        estimate = _central_differences(loss, at, step_size)
        loss(at, both)
        what = f"{both.Proto() if print_net else ''}The gradient of {str(input_to_check)!r} and its estimate"
        _require_close(what, _dense(ws, gradients[input_to_check], at), estimate, threshold)

    @staticmethod
    def CompareNets(
        nets: Sequence[core.Net],
        outputs: Sequence[Sequence[Any]],
        outputs_with_grad_ids: Sequence[int],
        inputs_with_grads: Sequence[Any],
        input_values: Mapping[Any, Any] | None = None,
        threshold: float = 1e-7,
        print_net_images: bool = False,
    ) -> None:
        """Raise unless all nets give the same `outputs` (a list for each net), and the same gradients."""
        if print_net_images:
            raise ArgumentError("CompareNets draws nothing. Use net_drawer, and leave print_net_images out.")
        results = []
        for net, names in zip(nets, outputs, strict=True):
            both, ws = net.Clone(net.Name()), Workspace()
            gradients = both.AddGradientOperators([names[place] for place in outputs_with_grad_ids])
            ws.store.update(Workspace.current.store)
            _feed(ws, (input_values or {}).items())
            ws.run(both)
            found = [_dense(ws, gradients[name], ws.fetch_blob(name)) for name in inputs_with_grads]
            results.append([*map(ws.fetch_blob, names), *found])
        labels = [
            *(f"The outputs {name}" for name in outputs[0]),
            *(f"The gradients of {x}" for x in inputs_with_grads),
        ]
        for other in results[1:]:
            for label, actual, expected in zip(labels, other, results[0], strict=True):
                _require_close(label, actual, expected, threshold)
