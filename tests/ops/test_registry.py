from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pytest
from netbuilder.gradient_checker import GradientChecker

from netbuilder import NetBuilderError, core, workspace
from netbuilder import graph as g
from netbuilder.ops import lookup, operator, registry
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference_engine")


@pytest.fixture(autouse=True)
def users_operator(monkeypatch):
    monkeypatch.setattr(registry, "_SCHEMAS", dict(registry._SCHEMAS))

    @operator("Mine", ignored=("hint",), refused={"legacy": 0})
    def mine(
        x: g.Tensor,
        shift: g.Tensor | None = None,
        *,
        lambda_: float = 1.0,
        axes: Sequence[int] | None = None,
        mode: Literal["a", "b"] = "a",
    ) -> g.Tensor:
        return x * g.sigmoid(lambda_ * x if shift is None else x + shift)


def test_a_users_operator_runs_and_gets_its_gradient():
    op, x = core.CreateOperator("Mine", "x", "y", **{"lambda": 2}), np.linspace(-1, 1, 5)
    feed(x=x)
    workspace.RunOperatorOnce(op)
    np.testing.assert_allclose(workspace.FetchBlob("y"), x / (1 + np.exp(-2 * x)))
    assert GradientChecker(1e-5, 1e-7).CheckSimple(op, [x], 0, [0])[0]


def test_arguments_are_converted_by_their_annotations():
    keywords = lookup("Mine").bind({"lambda": 2, "axes": 1, "hint": 5, "legacy": 0})
    assert keywords == {"lambda_": 2.0, "axes": (1,)}
    assert type(keywords["lambda_"]) is float


@pytest.mark.parametrize(
    ("inputs", "outputs", "arguments", "message"),
    [
        ("x", "y", {"lambda": "big"}, "'lambda' of Mine must be a number"),
        ("x", "y", {"axes": [0.5]}, "each element an integer"),
        ("x", "y", {"mode": "c"}, "one of 'a', 'b'"),
        ("x", "y", {"legacy": 1}, "does not support legacy=1"),
        (["x"] * 3, "y", {}, "1 to 2 input"),
        ("x", ["y", "z"], {}, "names 2 outputs, but has 1"),
    ],
)
def test_a_misuse_is_an_error(inputs, outputs, arguments, message):
    feed(x=np.ones(2))
    with pytest.raises(NetBuilderError, match=message):
        workspace.RunOperatorOnce(core.CreateOperator("Mine", inputs, outputs, **arguments))


def test_a_name_is_registered_once():
    with pytest.raises(NetBuilderError, match="exists already"):
        operator("Relu")(lambda x: x)


def test_a_python_operator_gets_copies_and_its_errors_pass_unchanged():
    def f(inputs, outputs, ws):
        inputs[0].data[...] = 5
        outputs[0].reshape(inputs[0].shape)
        outputs[0].data[...] = ws.blobs["x"].fetch() + 1
        if ws.has_blob("fail"):
            raise ZeroDivisionError

    op = core.CreatePythonOperator(f, "x", "y", pass_workspace=True)
    feed(x=np.ones(2, "f"))
    workspace.RunOperatorOnce(op)
    assert workspace.FetchBlob("y").tolist() == [2, 2]
    workspace.CreateBlob("fail")
    with pytest.raises(ZeroDivisionError):
        workspace.RunOperatorOnce(op)
