import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netbuilder import core, proto, utils
from netbuilder.errors import ArgumentError
from netbuilder.proto import DecodeError, caffe2_pb2
from netbuilder.proto.caffe2_pb2 import NetDef

text_format = pytest.importorskip("google.protobuf.text_format")

floats, ints = st.floats(allow_nan=False, width=32), st.integers(-(2**63), 2**63 - 1)
values = st.one_of(floats, ints, st.binary(), st.lists(floats), st.lists(ints), st.lists(st.binary()))


def net_with(**arguments):
    inner = NetDef(op=[core.CreateOperator("Inner", "a", "b")])
    return NetDef(name="né", op=[core.CreateOperator("Outer", ["x"], ["y"], body=inner, **arguments)])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(values)
def test_every_form_holds_a_message_exactly(value):
    net = net_with(value=value)
    assert NetDef.FromString(net.SerializeToString()) == net
    assert proto.parse_text(str(net), NetDef) == net
    assert text_format.Merge(text_format.MessageToString(net), NetDef()) == net
    assert proto.from_plain(json.loads(json.dumps(proto.to_plain(net))), NetDef) == net
    assert pickle.loads(pickle.dumps(net)) == net


def test_role_and_location_survive_copies_but_do_not_count_in_equality():
    with core.role(core.Role.UPDATE):
        net = net_with()
    plain = proto.from_plain(json.loads(json.dumps(proto.to_plain(net))), NetDef)
    for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)), plain:
        assert twin.op[0].role is core.Role.UPDATE
        assert twin.op[0].location.startswith(__file__)
    assert net == net_with()


def test_a_nested_message_is_set_by_writing_and_not_by_reading():
    op = caffe2_pb2.OperatorDef()
    assert op.device_option.device_type == 0
    assert not op.HasField("device_option")
    op.device_option.device_type = 0
    assert op.HasField("device_option")
    assert op != caffe2_pb2.OperatorDef()


def test_repeated_fields_copy_messages_and_check_types():
    net, op = NetDef(), core.CreateOperator("Relu", "x", "y")
    net.op.extend([op, op])
    op.output[0] = "z"
    net.op[1].input[:] = ["w"]
    assert [(each.input, each.output) for each in net.op] == [(["x"], ["y"]), (["w"], ["y"])]
    with pytest.raises(TypeError):
        net.op[0].input.append(3)
    with pytest.raises(TypeError):
        net.op.append(NetDef())
    with pytest.raises(AttributeError, match="extend"):
        net.op = []
    with pytest.raises(AttributeError):
        net.nmae = "typo"
    with pytest.raises(ValueError, match="out of range"):
        net.num_workers = 2**31


def test_a_failed_parse_changes_nothing():
    net = net_with(value=1)
    with pytest.raises(DecodeError, match="cut short"):
        net.ParseFromString(net.SerializeToString()[:-3])
    assert net == net_with(value=1)


@pytest.mark.parametrize("plain", [[], {"op": 3}, {"nothing": 1}, {"op": [{"@": {"role": "boss"}}]}])
def test_a_damaged_plain_form_is_refused(plain):
    with pytest.raises(DecodeError):
        proto.from_plain(plain, NetDef)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "i8", "f2", "f4", "f8", ">f4"])
def test_tensors_keep_type_and_order(dtype):
    array = np.asfortranarray(np.arange(-3, 3).reshape(2, 3).astype(dtype))
    back = utils.Caffe2TensorToNumpyArray(utils.NumpyArrayToCaffe2Tensor(array))
    assert back.dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(back, array)


def test_arguments_take_the_field_of_their_type():
    given = {"a": True, "b": np.float64(0.5), "c": [1, 2.5], "d": core.BlobReference("x"), "e": np.eye(2, dtype=int)}
    found = utils.ArgsToDict(utils.MakeArgument(name, value) for name, value in given.items())
    assert found == {"a": 1, "b": 0.5, "c": [1.0, 2.5], "d": b"x", "e": [1, 0, 0, 1]}
    for bad in [1, "a"], {"k": 1}, object(), [[1]]:
        with pytest.raises(ArgumentError, match="'bad'"):
            utils.MakeArgument("bad", bad)


def test_recording_and_printing_load_no_heavy_library():
    script = """if True:
        import sys
        from netbuilder import core, workspace, utils, visualize, dyndep, data_parallel_model, predictor
        net = core.Net("n")
        net.AddGradientOperators([net.Relu("x", "y")])
        str(net.Proto())
        print([name for name in ("google.protobuf", "networkx", "matplotlib", "numba", "lmdb") if name in sys.modules])
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
