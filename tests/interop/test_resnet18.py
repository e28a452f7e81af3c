"""A whole ResNet-18 as PyTorch exports it. The weights are random, so nothing is downloaded."""

import numpy as np
import pytest

pytest.importorskip("onnxruntime")
pytest.importorskip("torch")

import onnxruntime
import torch

from examples import finetune_resnet18
from netbuilder import Trainer


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")
def test_it_matches_onnxruntime_and_only_its_last_stage_trains(tmp_path):
    torch.manual_seed(0)
    finetune_resnet18.write_resnet18(path := tmp_path / "resnet18.onnx", pretrained=False)
    data = {"data": np.random.default_rng(0).standard_normal((2, 3, 40, 40), np.float32), "label": np.arange(2)}
    trainer = Trainer(*finetune_resnet18.build_model(path), seed=0)
    (want,) = onnxruntime.InferenceSession(path).run(["scores"], {"data": data["data"]})
    np.testing.assert_allclose(trainer.predict(data, "scores"), want, atol=1e-4)
    before = trainer.get_params()
    trainer.step(data)
    changed = {name.split(".")[0] for name, array in trainer.get_params().items() if (array != before[name]).any()}
    assert changed == {"layer4", "logits_w", "logits_b"}
