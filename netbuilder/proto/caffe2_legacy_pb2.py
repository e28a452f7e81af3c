"""The record of an image in the databases that the first Caffe's tools write."""

from netbuilder.proto.message import Field, Message


class CaffeDatum(Message):
    """An image file's bytes if `encoded`, or else pixels by channel, row and column; and a label."""

    __slots__ = ()
    channels = Field(1, "int32")
    height = Field(2, "int32")
    width = Field(3, "int32")
    data = Field(4, "bytes")
    label = Field(5, "int32")
    float_data = Field(6, "float", repeated=True)
    encoded = Field(7, "bool")
