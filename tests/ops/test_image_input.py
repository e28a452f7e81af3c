"""ImageInput. Caffe2's wheels lack it, so the oracle is plain NumPy on images whose answer is known."""

import io

import numpy as np
import pytest
from PIL import Image

from netbuilder import ModelHelper, NetBuilderError, brew, workspace
from netbuilder.proto import databases
from netbuilder.proto.caffe2_legacy_pb2 import CaffeDatum
from netbuilder.proto.caffe2_pb2 import TensorProto, TensorProtos
from netbuilder.proto.values import to_tensor_proto
from tests.support.workspaces import fresh_workspace  # noqa: F401

pytestmark = [pytest.mark.usefixtures("reference_engine"), pytest.mark.filterwarnings("error")]
BGR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def record(*tensors, image=None):
    first = TensorProto(data_type=4, string_data=[image or png(BGR[..., ::-1])])
    return TensorProtos(protos=[first, *map(to_tensor_proto, tensors or [np.int32([7])])])


def batch(*messages, outputs=("data", "label"), **arguments):
    path = workspace.RootFolder() + "/images"
    databases.write("minidb", path, [(f"key{place}", each.SerializeToString()) for place, each in enumerate(messages)])
    model = ModelHelper("images")
    arguments = {"batch_size": len(messages), "is_test": True, "order": "NHWC", "minsize": 6, "crop": 6} | arguments
    blobs = brew.image_input(model, model.CreateDB("reader", path, "minidb"), list(outputs), **arguments)
    model.net.set_rand_seed(1)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    return workspace.FetchBlobs(blobs)


def test_every_kind_of_record_gives_the_same_image():
    raw = TensorProto(data_type=3, dims=BGR.shape, byte_data=BGR.tobytes())
    planes = CaffeDatum(channels=3, height=6, width=9, data=BGR.transpose(2, 0, 1).tobytes(), label=7)
    encoded = CaffeDatum(data=png(BGR[..., ::-1]), encoded=True, label=7)
    settings = {"mean_per_channel": [1.0, 2.0, 3.0], "std": 2.0, "order": "NCHW"}
    for data, label in (
        batch(record(), TensorProtos(protos=[raw, record().protos[1]]), **settings),
        batch(planes, encoded, use_caffe_datum=True, **settings),
        batch(planes, encoded, use_caffe_datum=True, use_gpu_transform=True, **settings),
    ):
        assert (data.dtype, label.dtype, label.tolist()) == (np.float32, np.int32, [7, 7])
        np.testing.assert_array_equal(data, [((BGR[:, 1:7] - np.float32([1, 2, 3])) / 2).transpose(2, 0, 1)] * 2)


@pytest.mark.parametrize(("scale", "warp"), [(4, False), (2, False), (8, False), (4, True)])
def test_scaling_takes_the_mean_over_each_pixels_area(scale, warp):
    width = scale if warp else 9 * scale // 6
    fine = BGR.repeat(scale, 0).repeat(width, 1).reshape(scale, 6, width, 9, 3)
    expected = fine.mean((1, 3))[:, (width - scale) // 2 :][:, :scale]
    data, _ = batch(record(), minsize=None, scale=scale, crop=scale, warp=warp)
    np.testing.assert_allclose(data[0], expected, atol=0.501)


def test_grey_images_of_eight_and_sixteen_bits():
    grey = BGR[:, :6, 0]
    data, _ = batch(record(image=png(grey)), record(image=png(grey.astype(np.uint16) * 257)))
    np.testing.assert_array_equal(data, np.broadcast_to(grey[..., None], (2, 6, 6, 3)))
    data, _ = batch(record(), color=0)
    np.testing.assert_allclose(data[0, ..., 0], np.asarray(Image.fromarray(BGR[:, 1:7, ::-1]).convert("L")), atol=1)


def test_training_draws_every_crop_and_mirror():
    data, _ = batch(record(), batch_size=100, is_test=False, mirror=1)
    crops = [BGR[:, left : left + 6][:, ::way].astype(np.float32) for left in range(4) for way in (1, -1)]
    assert {image.tobytes() for image in data} == {crop.tobytes() for crop in crops}


def test_jitter_acts_only_in_training():
    flat = record(image=png(np.full((9, 9, 3), 100, np.uint8)))
    jitter = {"batch_size": 200, "color_jitter": 1, "scale_jitter_type": 1}
    assert (batch(flat, color_lighting=1, **jitter)[0] == 100).all()
    brightness = batch(flat, is_test=False, **jitter)[0]  # Saturation and contrast leave a flat grey as it is.
    assert 60 <= brightness.min() < 65 and 135 < brightness.max() <= 140
    lit = batch(flat, batch_size=200, is_test=False, color_lighting=1)[0]
    assert lit.std() == pytest.approx(0.1 * 0.2175 * 147, rel=0.2)


def test_labels_extra_tensors_and_a_box():
    message = record(np.int32([0, 2]), np.float32([0.5, 2]), np.int64([8, 9]), np.int32([0, 3, 6, 6]))
    data, label, extra = batch(message, outputs=("data", "label", "extra"), label_type=3, num_labels=3)
    np.testing.assert_array_equal(data[0], BGR[:, 3:])
    assert (label.tolist(), extra.tolist()) == ([[0.5, 0, 2]], [[8, 9]])
    assert batch(record(np.int32([1])), label_type=1, num_labels=3)[1].tolist() == [[0, 1, 0]]
    assert batch(record(np.float32([1, 2])), label_type=2, num_labels=2)[1].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "damaged",
    [
        record(image=png(BGR)[:90]),
        record(image=b"no image"),
        record(np.int32([1, 2])),
        record(np.int32([1]), np.float32([1])),
        TensorProtos(protos=[TensorProto(data_type=3, dims=[6, 6, 3], byte_data=b"short"), record().protos[1]]),
        CaffeDatum(data=png(BGR), encoded=True),
    ],
)
def test_a_damaged_record_is_an_error_with_its_key(damaged):
    with pytest.raises(NetBuilderError, match=r"the record 'key1' of .*images. is damaged"):
        batch(record(), damaged)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"scale": 6}, "either scale"), ({"crop": 7}, "does not fit"), ({"label_type": 1}, "num_labels")],
)
def test_arguments_that_contradict_are_refused(arguments, message):
    with pytest.raises(NetBuilderError, match=message):
        batch(record(), **arguments)
