"""The messages that describe an exported predictor."""

from netbuilder.proto.message import Field, Message


class ModelInfo(Message):
    """What a stored model is called."""

    __slots__ = ()
    project = Field(1, "string")
    modelClass = Field(2, "string")
    version = Field(3, "string")
    predictorType = Field(4, "string", "SINGLE_PREDICTOR")
    modelId = Field(5, "string")


class BlobsMap(Message):
    """A named list of blobs."""

    __slots__ = ()
    key = Field(1, "string")
    value = Field(2, "string", repeated=True)


class NetsMap(Message):
    """A named net."""

    __slots__ = ()
    key = Field(1, "string")
    value = Field(2, "NetDef")


class PlansMap(Message):
    """A named plan."""

    __slots__ = ()
    key = Field(1, "string")
    value = Field(2, "PlanDef")


class StringMap(Message):
    """A named string."""

    __slots__ = ()
    key = Field(1, "string")
    value = Field(2, "string")


class MetaNetDef(Message):
    """The nets and blob lists of an exported predictor."""

    __slots__ = ()
    blobs = Field(1, "BlobsMap", repeated=True)
    nets = Field(2, "NetsMap", repeated=True)
    modelInfo = Field(3, "ModelInfo")
    plans = Field(4, "PlansMap", repeated=True)
    applicationSpecificInfo = Field(5, "StringMap", repeated=True)
    blobsOrder = Field(6, "string", repeated=True)
    preLoadBlobs = Field(7, "string", repeated=True)
    requestOnlyEmbeddings = Field(9, "string", repeated=True)
