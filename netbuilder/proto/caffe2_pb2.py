"""The messages of Caffe2's nets and files, with its field names and numbers."""

from __future__ import annotations

import enum
from typing import Any, ClassVar

from netbuilder.proto.message import Enum, Field, Message

CPU = PROTO_CPU = 0
CUDA = PROTO_CUDA = 1
MKLDNN = PROTO_MKLDNN = 2
OPENGL = PROTO_OPENGL = 3
OPENCL = PROTO_OPENCL = 4
IDEEP = PROTO_IDEEP = 5
HIP = PROTO_HIP = 6
COMPILE_TIME_MAX_DEVICE_TYPES = PROTO_COMPILE_TIME_MAX_DEVICE_TYPES = 11
DeviceTypeProto = Enum(
    "DeviceTypeProto",
    PROTO_CPU=CPU,
    PROTO_CUDA=CUDA,
    PROTO_MKLDNN=MKLDNN,
    PROTO_OPENGL=OPENGL,
    PROTO_OPENCL=OPENCL,
    PROTO_IDEEP=IDEEP,
    PROTO_HIP=HIP,
)

_DATA_TYPE = Enum(
    "DataType",
    UNDEFINED=0,
    FLOAT=1,
    INT32=2,
    BYTE=3,
    STRING=4,
    BOOL=5,
    UINT8=6,
    INT8=7,
    UINT16=8,
    INT16=9,
    INT64=10,
    FLOAT16=12,
    DOUBLE=13,
    ZERO_COLLISION_HASH=14,
    REBATCHING_BUFFER=15,
)


class Role(str, enum.Enum):
    """The part of a training step that an operator belongs to."""

    FORWARD = "forward"
    BACKWARD = "backward"
    GRADIENT_EDIT = "gradient edit"
    UPDATE = "update"


class Segment(Message):
    """The range of elements that one chunk of a large tensor holds."""

    __slots__ = ()
    begin = Field(1, "int64")
    end = Field(2, "int64")


class TensorProto(Message):
    """A tensor's shape, type and elements."""

    __slots__ = ()
    DataType = _DATA_TYPE
    Segment = Segment
    dims = Field(1, "int64", repeated=True)
    data_type = Field(2, _DATA_TYPE, 1)
    float_data = Field(3, "float", packed=True)
    int32_data = Field(4, "int32", packed=True)
    byte_data = Field(5, "bytes")
    string_data = Field(6, "bytes", repeated=True)
    name = Field(7, "string")
    device_detail = Field(8, "DeviceOption")
    double_data = Field(9, "double", packed=True)
    int64_data = Field(10, "int64", packed=True)
    segment = Field(11, "Segment")
    raw_data = Field(13, "bytes")
    data_format = Field(15, "uint32")


class QTensorProto(Message):
    """A quantized tensor. It is carried through files, and no operator reads it."""

    __slots__ = ()
    dims = Field(1, "int64", repeated=True)
    precision = Field(2, "int32")
    scale = Field(3, "double")
    bias = Field(4, "double")
    is_signed = Field(5, "bool")
    data = Field(6, "int32", packed=True)
    name = Field(7, "string")
    data_type = Field(8, _DATA_TYPE, 2)
    scales = Field(9, "double", repeated=True)
    biases = Field(10, "double", repeated=True)
    axis = Field(11, "int32")
    is_multiparam = Field(12, "bool")


class TensorProtos(Message):
    """One record of a training database: a tensor for each input."""

    __slots__ = ()
    protos = Field(1, "TensorProto", repeated=True)


class TensorShape(Message):
    """A blob's shape and type."""

    __slots__ = ()
    dims = Field(1, "int64", repeated=True)
    data_type = Field(2, _DATA_TYPE, 1)
    unknown_dims = Field(3, "int32", repeated=True)
    unknown_shape = Field(4, "bool")
    name = Field(5, "string")


class TensorShapes(Message):
    """The shapes of several blobs."""

    __slots__ = ()
    shapes = Field(1, "TensorShape", repeated=True)


class Argument(Message):
    """A named argument of an operator or a net. One of the other fields holds its value."""

    __slots__ = ()
    name = Field(1, "string")
    f = Field(2, "float")
    i = Field(3, "int64")
    s = Field(4, "bytes")
    floats = Field(5, "float", repeated=True)
    ints = Field(6, "int64", repeated=True)
    strings = Field(7, "bytes", repeated=True)
    n = Field(8, "NetDef")
    nets = Field(9, "NetDef", repeated=True)
    t = Field(10, "TensorProto")
    tensors = Field(11, "TensorProto", repeated=True)
    qtensors = Field(12, "QTensorProto", repeated=True)


class DeviceOption(Message):
    """Where an operator runs, and its random seed."""

    __slots__ = ()
    device_type = Field(1, "int32")
    device_id = Field(2, "int32")
    random_seed = Field(3, "uint32")
    node_name = Field(4, "string")
    numa_node_id = Field(5, "int32")
    extra_info = Field(6, "string", repeated=True)


class OperatorDef(Message):
    """One operator. `role` and `location` are netbuilder's: they survive copies, and are not written to bytes."""

    __slots__ = ("caller", "location", "role", "vetted")
    NOTES: ClassVar[dict[str, Any]] = {"role": Role.FORWARD, "location": "", "caller": "", "vetted": 0}
    role: Role
    location: str  # "file:line" of the user's code that recorded it
    caller: str  # the function on that line
    vetted: int  # how many of the arguments have had their warnings

    input = Field(1, "string", repeated=True)
    output = Field(2, "string", repeated=True)
    name = Field(3, "string")
    type = Field(4, "string")
    arg = Field(5, "Argument", repeated=True)
    device_option = Field(6, "DeviceOption")
    engine = Field(7, "string")
    control_input = Field(8, "string", repeated=True)
    is_gradient_op = Field(9, "bool")
    debug_info = Field(10, "string")
    domain = Field(11, "string")
    op_version = Field(12, "int64")


class NetDef(Message):
    """A list of operators. `type` and `num_workers` chose Caffe2's scheduler, and change nothing here."""

    __slots__ = ()
    name = Field(1, "string")
    op = Field(2, "OperatorDef", repeated=True)
    type = Field(3, "string")
    num_workers = Field(4, "int32")
    device_option = Field(5, "DeviceOption")
    arg = Field(6, "Argument", repeated=True)
    external_input = Field(7, "string", repeated=True)
    external_output = Field(8, "string", repeated=True)


class ExecutionStep(Message):
    """A loop over nets or over other steps."""

    __slots__ = ()
    name = Field(1, "string")
    substep = Field(2, "ExecutionStep", repeated=True)
    network = Field(3, "string", repeated=True)
    num_iter = Field(4, "int64")
    criteria_network = Field(5, "string")
    concurrent_substeps = Field(6, "bool")
    report_net = Field(7, "string")
    report_interval = Field(8, "int32")
    should_stop_blob = Field(9, "string")
    only_once = Field(10, "bool")
    run_every_ms = Field(11, "int64")
    create_workspace = Field(12, "bool")
    num_concurrent_instances = Field(13, "int32")


class PlanDef(Message):
    """Nets, and the steps that run them."""

    __slots__ = ()
    name = Field(1, "string")
    network = Field(2, "NetDef", repeated=True)
    execution_step = Field(3, "ExecutionStep", repeated=True)


class BlobProto(Message):
    """A stored blob, or one chunk of it."""

    __slots__ = ()
    name = Field(1, "string")
    type = Field(2, "string")
    tensor = Field(3, "TensorProto")
    content = Field(4, "bytes")
    qtensor = Field(5, "QTensorProto")
    content_num_chunks = Field(6, "int32")
    content_chunk_id = Field(7, "int32")


class DBReaderProto(Message):
    """A stored database reader, with its place."""

    __slots__ = ()
    name = Field(1, "string")
    source = Field(2, "string")
    db_type = Field(3, "string")
    key = Field(4, "string")


class BlobSerializationOptions(Message):
    """How `Save` stores the blobs whose names match."""

    __slots__ = ()
    FloatFormat = Enum("FloatFormat", FLOAT_DEFAULT=0, FLOAT_PROTOBUF=1, FLOAT_BFLOAT16=2)
    blob_name_regex = Field(1, "string")
    chunk_size = Field(2, "int64")
    float_format = Field(3, FloatFormat)


class SerializationOptions(Message):
    """The `options` of `Save`. The first entry that matches a blob applies."""

    __slots__ = ()
    options = Field(1, "BlobSerializationOptions", repeated=True)
