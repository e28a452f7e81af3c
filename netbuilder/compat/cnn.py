"""`CNNModelHelper`, the older way to call `brew`: `model.Conv(...)` is `brew.conv(model, ...)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from netbuilder import core
from netbuilder.brew.registry import find_helper
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.initializers import Fill
from netbuilder.proto import caffe2_pb2

__all__ = ["CNNModelHelper"]


def _method(helper_name: str) -> Callable[..., Any]:
    helper = find_helper(helper_name)

    def call(self: CNNModelHelper, *args: Any, **kwargs: Any) -> Any:
        # The attribute is the truth: programs assign `model.order` after they have made the model.
        self.arg_scope["order"] = self.order
        return helper(self, *args, **kwargs)

    call.__doc__ = helper.__doc__
    return call


class CNNModelHelper(ModelHelper):
    """A model whose layers are methods. The arguments about cuDNN change nothing."""

    def __init__(
        self,
        order: str = "NCHW",
        name: str | None = None,
        use_cudnn: bool = True,
        cudnn_exhaustive_search: bool = False,
        ws_nbytes_limit: int | None = None,
        init_params: bool = True,
        skip_sparse_optim: bool = False,
        param_model: ModelHelper | None = None,
    ) -> None:
        if order not in ("NCHW", "NHWC"):
            raise ModelError(f"The order must be 'NCHW' or 'NHWC', not {order!r}. The name is the second argument.")
        hints = {"use_cudnn": use_cudnn, "cudnn_exhaustive_search": cudnn_exhaustive_search}
        super().__init__(name or "CNN", init_params, True, skip_sparse_optim, param_model, {"order": order, **hints})
        self.order = order
        self.use_cudnn = use_cudnn
        self.cudnn_exhaustive_search = cudnn_exhaustive_search
        self.ws_nbytes_limit = ws_nbytes_limit

    Accuracy = _method("accuracy")
    AddWeightDecay = _method("add_weight_decay")
    AveragePool = _method("average_pool")
    Concat = _method("concat")
    Conv = _method("conv")
    ConvNd = _method("conv_nd")
    ConvTranspose = _method("conv_transpose")
    DepthConcat = _method("depth_concat")
    Dropout = _method("dropout")
    FC = _method("fc")
    FC_Decomp = _method("fc_decomp")
    FC_Prune = _method("fc_prune")
    FC_Sparse = _method("fc_sparse")
    GroupConv = _method("group_conv")
    GroupConv_Deprecated = _method("group_conv_deprecated")
    ImageInput = _method("image_input")
    InstanceNorm = _method("instance_norm")
    Iter = _method("iter")
    LRN = _method("lrn")
    MaxPool = _method("max_pool")
    MaxPoolWithIndex = _method("max_pool_with_index")
    PRelu = _method("prelu")
    PackedFC = _method("packed_fc")
    Relu = _method("relu")
    Softmax = _method("softmax")
    SpatialBN = _method("spatial_bn")
    SpatialGN = _method("spatial_gn")
    Sum = _method("sum")
    Transpose = _method("transpose")
    VideoInput = _method("video_input")

    def PadImage(self, blob_in: Any, blob_out: Any, **kwargs: Any) -> core.BlobReference:
        """Pad images, in this model's order."""
        return self.net.PadImage(blob_in, blob_out, **{"order": self.order, **kwargs})

    @property
    def XavierInit(self) -> Fill:
        return "XavierFill", {}

    @property
    def MSRAInit(self) -> Fill:
        return "MSRAFill", {}

    @property
    def ZeroInit(self) -> Fill:
        return "ConstantFill", {}

    def ConstantInit(self, value: float) -> Fill:
        return "ConstantFill", {"value": float(value)}

    @property
    def CPU(self) -> caffe2_pb2.DeviceOption:
        return core.DeviceOption(caffe2_pb2.CPU)
