"""What scripts use of Caffe2's C++ extension, which they know as `workspace.C`."""

from __future__ import annotations

from typing import NamedTuple

from netbuilder.core import devices
from netbuilder.ops import registry
from netbuilder.ops.python import TensorCPU
from netbuilder.proto.databases import Mode, create_db, registered_dbs
from netbuilder.proto.devices import cpu_stands_in
from netbuilder.workspace import current
from netbuilder.workspace.current import Blobs as blobs
from netbuilder.workspace.current import Nets as nets
from netbuilder.workspace.current import RegisteredOperators as registered_operators
from netbuilder.workspace.nets import CreatedNet as Net
from netbuilder.workspace.predictor import Predictor
from netbuilder.workspace.space import Blob, Workspace

__all__ = [
    "Blob",
    "Mode",
    "Net",
    "OpSchema",
    "Predictor",
    "TensorCPU",
    "Workspace",
    "benchmark_net",
    "blobs",
    "create_db",
    "nets",
    "registered_dbs",
    "registered_operators",
]

has_gpu_support = has_cuda_support = cpu_stands_in()
has_hip_support = has_mkldnn = use_mkldnn = use_rocm = use_trt = False

# Caffe2's `workspace` wrapped these, and some scripts go around it.
benchmark_net, benchmark_net_once = current.BenchmarkNet, current.BenchmarkNetOnce
create_blob, has_blob, reset_blob = current.CreateBlob, current.HasBlob, current.ResetBlob
feed_blob, fetch_blob = current.FeedBlob, current.FetchBlob
serialize_blob, deserialize_blob = current.SerializeBlob, current.DeserializeBlob
create_net, run_net, run_net_once = current.CreateNet, current.RunNet, current.RunNetOnce
run_operator_once, run_plan = current.RunOperatorOnce, current.RunPlan
current_workspace, switch_workspace, workspaces = current.CurrentWorkspace, current.SwitchWorkspace, current.Workspaces
reset_workspace, root_folder = current.ResetWorkspace, current.RootFolder
global_init = devices.GlobalInit
set_engine_pref = set_global_engine_pref = set_op_engine_pref = set_per_op_engine_pref = devices.SetEnginePref


def num_cuda_devices() -> int:
    """0, or 1 if NETBUILDER_GPU_ON_CPU lets the CPU stand in for GPUs. Any number of them can then be used."""
    return int(cpu_stands_in())


class OpSchema:
    """An operator's inputs, arguments and documentation. Outputs are not declared, so any number is allowed."""

    inf = 2**31 - 1

    class Argument(NamedTuple):
        name: str
        description: str
        required: bool

    def __init__(self, schema: registry.OperatorSchema) -> None:
        self._schema = schema
        code = getattr(schema.body, "__code__", None)
        self.file: str = code.co_filename if code else ""
        self.line: int = code.co_firstlineno if code else 0
        self.doc, self.private = schema.doc, False
        self.min_input, most = schema.input_range
        self.max_input = self.inf if most is None else most
        self.min_output, self.max_output = 0, self.inf
        parameters = schema.signature.parameters.values()
        self.input_desc = [(p.name, "") for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        self.output_desc: list[tuple[str, str]] = []
        self.args = [
            self.Argument(name, "" if each.required else f"default {each.default!r}", each.required)
            for name, each in schema.arguments.items()
        ]

    @classmethod
    def get(cls, name: str) -> OpSchema | None:
        schema = registry.find(name)
        return None if schema is None else cls(schema)

    def CalculateOutput(self, num_input: int) -> int:
        """How many outputs the operator gets if it is recorded with so many inputs, and without names for them."""
        return self._schema.output_count(num_input, {})

    def num_inputs_allowed(self, count: int) -> bool:
        return self.min_input <= count <= self.max_input

    def num_outputs_allowed(self, count: int) -> bool:
        return self.min_output <= count <= self.max_output

    def num_inputs_outputs_allowed(self, inputs: int, outputs: int) -> bool:
        return self.num_inputs_allowed(inputs) and self.num_outputs_allowed(outputs)
