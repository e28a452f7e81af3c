"""`Predictor`: a pair of exported nets, run in a workspace of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from netbuilder import execution
from netbuilder.errors import ArgumentError, did_you_mean
from netbuilder.execution.trust import require_self_contained
from netbuilder.proto.devices import require_cpu
from netbuilder.workspace.nets import as_net_def
from netbuilder.workspace.space import Workspace, blob_name


class Predictor:
    """Runs `init_net` once, and `predict_net` for each call of `run`. Both are nets, `NetDef`s or their bytes."""

    def __init__(self, init_net: Any, predict_net: Any) -> None:
        init, proto = as_net_def(init_net), as_net_def(predict_net)
        if not proto.op:
            raise ArgumentError("The predict net has no operators. Is the file empty, or of another kind?")
        require_cpu(proto.device_option)
        require_self_contained([init, proto])
        self._workspace = Workspace()
        self._workspace.store.update(execution.initial_values(init.op))
        steps = execution.instructions_of(proto.op)
        self._inputs = list(proto.external_input) or execution.free_inputs(steps)
        self._outputs = list(proto.external_output) or list(steps[-1].outputs)
        # What the net both reads and writes is its state, and lasts from call to call.
        kept = [*self._outputs, *execution.free_inputs(steps)]
        self._runner = execution.Runner(steps, self._workspace.store, keep=kept)

    def run(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> list[Any]:
        """The external outputs. `inputs` maps names to arrays, or lists the first external inputs in order."""
        if not isinstance(inputs, Mapping):
            if not isinstance(inputs, list | tuple) or len(inputs) > len(self._inputs):
                raise ArgumentError(f"Give a dict, or a list of arrays for the first of {self._inputs[:8]}.")
            inputs = dict(zip(self._inputs, inputs, strict=False))
        for name, array in inputs.items():
            if (name := blob_name(name)) not in self._inputs and name not in self._runner.inputs:
                raise ArgumentError(f"The net has no input {name!r}.{did_you_mean(name, self._inputs)}")
            self._workspace.feed_blob(name, array)
        self._runner.run()
        return [self._workspace.fetch_blob(name) for name in self._outputs]
