"""Blob queues, fed by threads and by the steps of a plan."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from netbuilder import NetBuilderError, core, workspace
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference_engine")


def run(type, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(type, inputs, outputs, **arguments))
    return [workspace.FetchBlob(name) for name in outputs]


def put(name, *values):
    feed(**{name: np.float32(values)})
    return run("SafeEnqueueBlobs", ["queue", name], [name, name + "_full"])[1]


@pytest.fixture
def pool():
    run("CreateBlobsQueue", [], ["queue"], capacity=2)
    with ThreadPoolExecutor(3) as threads:
        yield threads
        workspace.ResetWorkspace()


def waiting(pool, call, *arguments):
    future = pool.submit(call, *arguments)
    with pytest.raises(Exception) as caught:
        future.result(0.1)
    assert caught.typename == "TimeoutError"
    return future


def test_a_closed_queue_acts_as_caffe2s(pool):
    """Real Caffe2 gives these very results."""
    assert not put("a", 1, 2)
    run("CloseBlobsQueue", ["queue"], [])
    assert (put("a", 3), put("a", 4)) == (False, True)
    rows, ended = run("SafeDequeueBlobs", ["queue"], ["rows", "ended"], num_records=5)
    assert (rows.tolist(), ended.shape, ended.dtype, bool(ended)) == ([1, 2, 3], (), bool, False)
    assert run("SafeDequeueBlobs", ["queue"], ["rows", "ended"])[1]
    with pytest.raises(RuntimeError, match="closed and empty"):
        run("DequeueBlobs", ["queue"], ["rows"])


def test_threads_feed_a_net_and_nothing_is_lost(pool, engine):
    feed(total=np.float32([0]))
    net = core.Net("consumer")
    net.Add(["total", net.DequeueBlobs("queue", "x")], "total")
    workspace.CreateNet(net)
    feeders = [pool.submit(lambda name: [put(name, value) for value in range(40)], name) for name in "abc"]
    workspace.RunNet(net, 120)
    assert workspace.FetchBlob("total") == 3 * sum(range(40))
    assert not any(any(feeder.result(60)) for feeder in feeders)


def test_closing_wakes_readers_and_writers(pool):
    feed(ended_rows=np.float32([0]))
    safe = waiting(pool, run, "SafeDequeueBlobs", ["queue"], ["ended_rows", "ended"])
    plain = waiting(pool, run, "DequeueBlobs", ["queue"], ["rows"])
    for place in range(20):  # More operators than a workspace keeps planned.
        run("ConstantFill", [], [f"filler{place}"], shape=[1])
    run("CloseBlobsQueue", ["queue"], [])
    assert safe.result(60)[1]
    with pytest.raises(NetBuilderError, match="closed and empty"):
        plain.result(60)

    run("CreateBlobsQueue", [], ["queue"])
    put("a", 1)
    writer = waiting(pool, put, "a", 2)
    run("CloseBlobsQueue", ["queue"], [])
    assert writer.result(60)


def test_a_reset_and_a_timeout_end_a_wait(pool):
    with pytest.raises(NetBuilderError, match=r"empty for 0\.01 s"):
        run("DequeueBlobs", ["queue"], ["rows"], timeout_secs=0.01)
    reader = waiting(pool, run, "SafeDequeueBlobs", ["queue"], ["rows", "ended"])
    workspace.ResetWorkspace()
    with pytest.raises(NetBuilderError, match="was reset"):
        reader.result(60)
    assert workspace.Blobs() == []


@pytest.mark.usefixtures("default_sigint")
def test_ctrl_c_ends_a_wait(pool):
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        run("DequeueBlobs", ["queue"], ["rows"], timeout_secs=60)
    assert not pool.submit(put, "a", 7).result(60)
    assert run("DequeueBlobs", ["queue"], ["rows"]) == [7]


def test_a_python_operator_may_wait_for_a_thread_that_uses_the_workspace(pool):
    net = core.Net("waits")
    net.Python(lambda inputs, outputs: pool.submit(put, "a", 5).result(60))([], [])
    net.DequeueBlobs("queue", "x")
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("x") == 5


@pytest.mark.parametrize("fails", [False, True])
def test_concurrent_steps_of_a_plan_meet_at_a_queue(pool, fails):
    feed(total=np.float32([0]), one=np.float32([1]), ok=np.array(not fails))
    produce, consume = core.Net("produce"), core.Net("consume")
    produce.Assert("ok", [])
    produce.EnqueueBlobs(["queue", "one"], "one")
    consume.Add(["total", consume.DequeueBlobs("queue", "x")], "total")
    steps = [core.execution_step(net.Name(), net, num_iter=10) for net in (consume, produce)]
    plan = core.execution_step("both", steps, concurrent_substeps=True)
    if fails:
        with pytest.raises(NetBuilderError, match="Assert failed"):
            workspace.RunPlan(plan)
    else:
        workspace.RunPlan(plan)
        assert workspace.FetchBlob("total") == 10


def test_a_record_must_fit_its_queue(pool):
    with pytest.raises(NetBuilderError, match="num_blobs=1"):
        run("DequeueBlobs", ["queue"], ["x", "y"])


def test_the_status_needs_an_output_of_its_own(pool):
    feed(x=np.float32([0]))
    with pytest.raises(NetBuilderError, match="2 outputs"):
        run("SafeEnqueueBlobs", ["queue", "x"], ["status"])
