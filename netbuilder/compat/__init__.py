"""Modules that only scripts written for Caffe2 need.

This folder is on `netbuilder.__path__`, so each is imported by Caffe2's name, as in `from netbuilder import muji`.
Import none of them through `netbuilder.compat`, which would load it a second time.
"""

from __future__ import annotations

from typing import Any

from netbuilder.errors import NotOfferedError

_INSTEAD = {
    "layer_model_helper layer_model_instantiator layers schema normalizer normalizer_context": (
        "Build the model with ModelHelper and brew."
    ),
    "task session pipeline dataio dataset cached_reader db_file_reader record_queue queue_util text_file_reader": (
        "Feed batches in a Python loop, or give Trainer.fit a generator. netbuilder.data reads tables."
    ),
    "data_workers parallel_workers": (
        "Start a threading.Thread that calls FeedBlob and runs EnqueueBlobs, and read with DequeueBlobs."
    ),
    "checkpoint": "Use the operators Save and Load, or Trainer.save.",
    "control": "Use net_builder, brew.cond and brew.loop, or core.execution_step.",
    "attention crf crf_predict crf_viterbi hsm_util tt_core rnn models.seq2seq": (
        "Write the layer with brew, rnn_cell or an operator of your own (netbuilder.ops.operator)."
    ),
    "functional": "Use core.CreateOperator and workspace.RunOperatorOnce.",
    "helpers": "Its functions are in netbuilder.brew.",
    "onnx": "Use netbuilder.interop.import_onnx and export_onnx.",
    "caffe_translator proto.caffe_pb2": "Convert the model to ONNX, and use netbuilder.interop.import_onnx.",
    "models.download": "Fetch the model's two .pb files yourself, and use netbuilder.predictor.load_model.",
    "predictor.serde": "Use a message's SerializeToString and ParseFromString.",
    "proto.hsm_pb2 proto.predictor_consts_pb2 proto.prof_dag_pb2 proto.torch_pb2": (
        "The messages of nets and files are in netbuilder.proto.caffe2_pb2 and metanet_pb2."
    ),
    "net_printer mint": "Use print(net.Proto()), model.summary() or netbuilder.net_drawer.",
    "nomnigraph nomnigraph_transformations transformations convert": (
        "The compiler fuses operators by itself. Edit net.Proto(), and read net.graph."
    ),
    "ideep mkl trt fakelowp fakefp16_transform_lib": "There is one engine, and netbuilder.compression quantizes.",
    "build extension_loader lazy lazy_dyndep binarysize": "There is no C++ library to load, so remove the import.",
    "hypothesis_test_util serialized_test operator_test optimizer_test_util layer_test_util hip_test_util "
    "ideep_test_util mkl_test_util test": "Use netbuilder.test_util and netbuilder.gradient_checker.",
    "benchmark_generator convnet_benchmarks embedding_generation_benchmark lstm_benchmark numa_benchmark": (
        "Use workspace.BenchmarkNet or Trainer.profile."
    ),
    "docs examples": "See the folders docs and examples of netbuilder's checkout.",
}
_LEFT_OUT = {f"netbuilder.{name}": instead for names, instead in _INSTEAD.items() for name in names.split()}


class ModuleLeftOutError(NotOfferedError, ModuleNotFoundError):
    """A module of Caffe2's is not offered."""


class LeftOutFinder:
    """Stands last on `sys.meta_path`, and so hears only of modules that do not exist."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name in _LEFT_OUT:
            # With a `name`, `from netbuilder import schema` would put Python's own message in the place of this one.
            raise ModuleLeftOutError(
                f"netbuilder does not offer Caffe2's {name.removeprefix('netbuilder.')}. {_LEFT_OUT[name]}"
            )
