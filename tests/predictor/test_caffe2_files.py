"""The files in `recorded/` were written by real Caffe2."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from netbuilder import NetBuilderError, Trainer, brew, core, predictor, utils, workspace
from netbuilder.model_helper import ModelHelper
from netbuilder.optimizer import Frozen, SgdOptimizer, build_sgd
from netbuilder.optimizer_context import UseOptimizer
from netbuilder.predictor import mobile_exporter, predictor_exporter
from netbuilder.proto import blob_files, caffe2_pb2, databases
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytest.importorskip("google.protobuf")
pytestmark = [pytest.mark.usefixtures("reference_engine"), pytest.mark.filterwarnings("error")]

RECORDED = Path(__file__).parent / "recorded"
with np.load(RECORDED / "expected.npz") as file:
    DATA, PROB = file["data"], file["prob"]
TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "float16", "float32", "float64"]


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def check_pair(folder, suffix):
    nets = [predictor.read_net(folder / f"{name}.{suffix}") for name in ("init_net", "predict_net")]
    np.testing.assert_allclose(workspace.Predictor(*nets).run([DATA])[0], PROB, atol=1e-6)


def check_database(path, db_type="minidb"):
    workspace.ResetWorkspace()
    net = predictor_exporter.prepare_prediction_net(path, db_type)
    feed(data=DATA)
    workspace.RunNet(net)
    np.testing.assert_allclose(workspace.FetchBlob("prob"), PROB, atol=1e-6)


def check_blobs(path, db_type="minidb"):
    workspace.ResetWorkspace()
    run("Load", [], [], db=path, db_type=db_type, absolute_path=1, load_all=1)
    for dtype in TYPES:
        np.testing.assert_array_equal(workspace.blobs[dtype], np.arange(10).reshape(2, 5).astype(dtype), strict=True)
    assert workspace.FetchBlob("strings").tolist() == [b"a", b"\xff\0"]


def test_caffe2s_files_predict_the_same():
    check_pair(RECORDED, "pb")
    check_pair(RECORDED, "pbtxt")
    check_database(RECORDED / "predictor.minidb")
    check_blobs(RECORDED / "blobs.minidb")


def test_a_net_is_written_with_caffe2s_very_bytes():
    for name in "init_net.pb", "predict_net.pb":
        assert predictor.read_net(RECORDED / name).SerializeToString() == (RECORDED / name).read_bytes()


@pytest.mark.parametrize("db_type", ["minidb", "lmdb"])
def test_our_files_predict_the_same(tmp_path, db_type):
    """`record.py` checks this test's folder with real Caffe2."""
    if db_type == "lmdb":
        pytest.importorskip("lmdb")
    model = ModelHelper("small")
    x = brew.conv(model, "data", "conv", 2, 3, kernel=3, pad=1)
    x = brew.relu(model, brew.spatial_bn(model, x, "bn", 3, is_test=True), "relu")
    brew.softmax(model, brew.fc(model, brew.max_pool(model, x, "pool", kernel=2, stride=2), "fc", 12, 4), "prob")
    check_blobs(RECORDED / "blobs.minidb")
    run("Save", [*TYPES, "strings"], [], db=f"blobs.{db_type}", db_type=db_type, chunk_size=3)
    workspace.RunNetOnce(predictor.read_net(RECORDED / "init_net.pb"))
    nets = mobile_exporter.Export(workspace, model.net, model.GetAllParams())
    for name, net in zip(["init_net", "predict_net"], nets, strict=True):
        predictor.write_net(net, tmp_path / f"{name}.pb")
        predictor.write_net(net, tmp_path / f"{name}.pbtxt")
    meta = predictor_exporter.PredictorExportMeta(model.net, model.GetAllParams(), ["data"], ["prob"], {"prob": [1]})
    predictor_exporter.save_to_db(db_type, tmp_path / f"predictor.{db_type}", meta)
    shutil.copy(RECORDED / "expected.npz", tmp_path)
    check_pair(tmp_path, "pb")
    check_pair(tmp_path, "pbtxt")
    check_database(tmp_path / f"predictor.{db_type}", db_type)
    check_blobs(tmp_path / f"blobs.{db_type}", db_type)


def test_export_keeps_every_element_type():
    check_blobs(RECORDED / "blobs.minidb")
    before = {name: workspace.FetchBlob(name) for name in workspace.Blobs()}
    init_net, _ = mobile_exporter.Export(workspace, core.Net("empty"), before)
    workspace.ResetWorkspace()
    workspace.RunNetOnce(init_net.SerializeToString())
    for name, value in before.items():
        np.testing.assert_array_equal(workspace.FetchBlob(name), value, strict=True)


def test_a_trainers_weights_are_exported():
    model = predictor.load_model(RECORDED / "init_net.pb", RECORDED / "predict_net.pb")
    deployed = model.net.Clone("deployed")
    loss = model.net.LabelCrossEntropy(["prob", "label"], "xent").AveragedLoss([], "loss")
    trainer = Trainer(model, loss, optimizer=SgdOptimizer(0.5))
    trainer.step({"data": DATA, "label": np.zeros(5, "i")})
    (prob,) = workspace.Predictor(*mobile_exporter.Export(trainer, deployed, model.GetAllParams())).run([DATA])
    np.testing.assert_allclose(prob, trainer.predict({"data": DATA}, "prob"), atol=1e-6)
    assert not np.allclose(prob, PROB, atol=1e-3)


def test_chunks_may_come_in_any_order_but_must_all_come(tmp_path):
    records = list(databases.records("minidb", str(RECORDED / "blobs.minidb")))[::-1]
    databases.write("minidb", str(tmp_path / "reversed"), records)
    check_blobs(tmp_path / "reversed")
    databases.write("minidb", str(tmp_path / "holed"), [pair for pair in records if pair[0] != b"int8#%1"])
    with pytest.raises(NetBuilderError, match=r"holed.*'int8'.*cut short"):
        check_blobs(tmp_path / "holed")
    assert not workspace.Blobs()


def test_a_loaded_net_is_fine_tuned_under_contexts():
    with UseOptimizer({"DEFAULT": Frozen(), "BIAS": SgdOptimizer(0.5), "NORM": Frozen()}):
        model = predictor.load_model(RECORDED / "init_net.pb", RECORDED / "predict_net.pb")
    assert model.params == ["conv_w", "conv_b", "bn_s", "bn_b", "fc_w", "fc_b"]
    assert model.GetComputedParams() == ["bn_rm", "bn_riv"]
    model.AddGradientOperators([model.net.LabelCrossEntropy(["prob", "label"], "xent").AveragedLoss([], "loss")])
    build_sgd(model, 0.1)
    feed(data=DATA, label=np.zeros(5, "i"))
    workspace.RunNetOnce(model.param_init_net)
    before = {name: workspace.FetchBlob(name) for name in model.GetAllParams()}
    workspace.RunNetOnce(model.net)
    np.testing.assert_allclose(workspace.FetchBlob("prob"), PROB, atol=1e-6)
    assert {name for name in before if (workspace.FetchBlob(name) != before[name]).any()} == {"conv_b", "fc_b"}


@pytest.mark.parametrize("db_type", ["minidb", "lmdb"])
def test_batches_are_read_round_and_round(tmp_path, db_type):
    if db_type == "lmdb":
        pytest.importorskip("lmdb")
    database = workspace.C.create_db(db_type, tmp_path / "db", workspace.C.Mode.new)
    transaction = database.new_transaction()
    for key, value in databases.records("minidb", str(RECORDED / "samples.minidb")):
        transaction.put(key, value)
    database.close()
    model = ModelHelper("reader")
    brew.db_input(model, ["data", "label"], batch_size=2, db=str(tmp_path / "db"), db_type=db_type)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    for labels in [0, 1], [2, 0], [1, 2]:
        workspace.RunNet(model.net)
        np.testing.assert_array_equal(workspace.FetchBlob("label"), np.array(labels, "i"), strict=True)
        assert workspace.FetchBlob("data").tolist() == [[[label] * 2] for label in labels]


def test_checkpoints_are_written_on_their_iterations(tmp_path):
    net = core.Net("n")
    net.Checkpoint([net.Iter("iter", "iter"), "w"], [], db="at_%03d.db", db_type="minidb", every=2)
    feed(iter=np.zeros(1, np.int64), w=np.ones(2))
    workspace.CreateNet(net)
    workspace.RunNet(net, 5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["at_002.db", "at_004.db"]
    run("Load", [], ["iter"], db="at_002.db", db_type="minidb")
    assert workspace.FetchBlob("iter") == 2


def test_a_failed_save_leaves_the_old_file(tmp_path):
    feed(w=np.ones(2))
    run("Save", "w", [], db="db", db_type="minidb")
    before = (tmp_path / "db").read_bytes()
    workspace.FeedBlob("unstorable", np.ones(2, np.uint64))
    with pytest.raises(NetBuilderError, match="uint64"):
        run("Save", ["w", "unstorable"], [], db="db", db_type="minidb")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("name", ["init_net.pb", "predict_net.pbtxt", "predictor.minidb", "expected.npz"])
def test_a_cut_or_foreign_file_is_refused_by_name(tmp_path, name):
    content = (RECORDED / name).read_bytes()
    for size in 0, 5, len(content) // 2 + 1, len(content) - 3:
        (path := tmp_path / "damaged").write_bytes(content[:size])
        with pytest.raises(NetBuilderError, match="damaged"):
            predictor.read_net(path)
        with pytest.raises(NetBuilderError, match="damaged"):
            predictor_exporter.prepare_prediction_net(path, "minidb")


def test_a_cut_or_foreign_lmdb_is_refused(tmp_path):
    pytest.importorskip("lmdb")
    databases.write("lmdb", str(tmp_path / "db"), [(str(key), bytes(5000)) for key in range(20)])
    content = (tmp_path / "db/data.mdb").read_bytes()
    for damaged in content[: len(content) // 2], b"foreign" * 5000, b"":
        (tmp_path / "db/data.mdb").write_bytes(damaged)
        with pytest.raises(NetBuilderError, match="LMDB"):
            run("CreateDB", [], "reader", db=tmp_path / "db", db_type="lmdb")


def test_a_file_cannot_claim_more_memory_than_it_fills(tmp_path):
    blob = blob_files.to_blob_proto("w", np.ones(2, "f"))
    blob.tensor.dims[:] = [2**40]
    databases.write("minidb", str(tmp_path / "claims"), [("w", blob.SerializeToString())])
    (tmp_path / "header").write_bytes(struct.pack("<ii", 1, 2**31 - 1) + b"w")
    for name in "claims", "header":
        with pytest.raises(NetBuilderError, match="cut short"):
            run("Load", [], "w", db=name, db_type="minidb")
    init = caffe2_pb2.NetDef(op=[core.CreateOperator("GaussianFill", [], "w", shape=[2**20, 2**20])])
    with pytest.raises(MemoryError, match="TiB"):
        workspace.Predictor(init, (RECORDED / "predict_net.pb").read_bytes())


@pytest.mark.parametrize(
    "op",
    [
        core.CreateOperator("Load", [], "w", db="elsewhere", db_type="minidb", absolute_path=1),
        core.CreateOperator("Print", "data", [], to_file=1),
        core.CreatePythonOperator(print, [], []),
    ],
)
def test_a_model_file_reaches_no_file_and_no_code(op):
    predict = (RECORDED / "predict_net.pb").read_bytes()
    nesting = caffe2_pb2.OperatorDef(type="If", arg=[utils.MakeArgument("then_net", caffe2_pb2.NetDef(op=[op]))])
    for load in workspace.Predictor, predictor.load_model:
        for each in op, nesting:
            with pytest.raises(NetBuilderError, match="outside the model"):
                load(caffe2_pb2.NetDef(op=[each]).SerializeToString(), predict)
