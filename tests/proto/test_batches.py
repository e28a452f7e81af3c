"""The quick way to decode a batch gives what protobuf gives for each record, or steps aside."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from netbuilder.proto import DecodeError, blob_files
from netbuilder.proto.batches import BatchDecoder
from netbuilder.proto.caffe2_pb2 import TensorProto, TensorProtos
from netbuilder.proto.values import to_tensor_proto

TYPES = st.sampled_from(["float32", "float64", "int32", "int64", "uint8", "int8", "uint16", "int16"])
COLUMNS = arrays(TYPES, array_shapes(min_dims=0, max_dims=2, max_side=3).map(lambda shape: (3, *shape)))


def records_of(columns):
    rows = zip(*columns, strict=True)
    return [TensorProtos(protos=[to_tensor_proto(np.asarray(x)) for x in row]).SerializeToString() for row in rows]


def assert_same(columns, expected):
    for column, other in zip(columns, expected, strict=True):
        np.testing.assert_array_equal(column, other, strict=True)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(COLUMNS, min_size=1, max_size=3))
def test_records_that_are_alike_take_the_quick_way(columns):
    assert_same(BatchDecoder().stacked(records_of(columns)), columns)


def test_bytes_and_a_vector_without_dims():
    image, label = TensorProto(data_type=3, dims=[1, 2], byte_data=b"ab"), TensorProto(float_data=[1, 2])
    records = [TensorProtos(protos=[image, label]).SerializeToString()] * 2
    assert_same(BatchDecoder().stacked(records), [np.uint8([[[97, 98]]] * 2), np.float32([[1, 2]] * 2)])


def test_no_damage_gives_another_result_than_the_slow_way():
    records = records_of([np.float32([[1, 2], [3, 4], [5, 6]]), np.int32([[5, 300], [200, 0], [128, 1]])])
    accepted = 0
    for row, record in enumerate(records):
        cut = [record[:place] for place in range(len(record))]
        changed = [record[:at] + bytes([x]) + record[at + 1 :] for at in range(len(record)) for x in (0, 2, 10, 0x80)]
        for damaged in (*cut, *changed, record * 2):
            batch = [*records[:row], damaged, *records[row + 1 :]]
            try:
                columns = BatchDecoder().stacked(batch)
            except DecodeError:
                continue
            if columns is not None:
                assert_same(columns, map(np.stack, zip(*blob_files.tensor_rows(batch), strict=True)))
                accepted += 1
    assert accepted > 50
