"""Import a pretrained ResNet-18 through ONNX, and teach its last stage Fashion-MNIST while the rest stays frozen.

Give it an ONNX file, or let it make one from `timm/resnet18.a1_in1k`, which needs torch and huggingface_hub.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx

from netbuilder import Trainer, UseOptimizer, brew
from netbuilder.data import load_fashion_mnist
from netbuilder.interop import import_onnx
from netbuilder.optimizer import AdamWOptimizer, Frozen

SIDE = 56


def write_resnet18(path, pretrained=True):
    """The net in PyTorch, under the checkpoint's names, as an ONNX file with the outputs `features` and `scores`."""
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            stride = after // before
            self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
            self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
            shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)] if stride > 1 else []
            self.downsample = nn.Sequential(*shortcut)

        def forward(self, x):
            return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()

    class ResNet18(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.bn1, self.fc = (
                nn.Conv2d(3, 64, 7, 2, 3, bias=False),
                nn.BatchNorm2d(64),
                nn.Linear(512, 1000),
            )
            for stage, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
                self.add_module(f"layer{stage}", nn.Sequential(Block(before, after), Block(after, after)))

        def forward(self, x):
            x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
            features = self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))
            return features, self.fc(features)

    net = ResNet18().eval()
    if pretrained:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    free = {0: "batch", 2: "height", 3: "width"}
    names = {"input_names": ["data"], "output_names": ["features", "scores"], "dynamic_axes": {"data": free}}
    torch.onnx.export(net, torch.zeros(1, 3, 224, 224), path, dynamo=False, do_constant_folding=False, **names)


def build_model(path):
    """The model and its loss. Its inputs are `data` and `label`, and its prediction is `softmax`."""
    names = [tensor.name for tensor in onnx.load(path).graph.initializer]
    last_stage = {name: "LAST_STAGE" for name in names if name.startswith("layer4") and "running" not in name}
    with UseOptimizer({"DEFAULT": Frozen(), "LAST_STAGE": AdamWOptimizer(3e-4)}):
        model = import_onnx(path, tags={**last_stage, "fc.weight": None, "fc.bias": None})
    with UseOptimizer(AdamWOptimizer(3e-3)):
        logits = brew.fc(model, "features", "logits", 512, 10)
    softmax, loss = model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    brew.accuracy(model, [softmax, "label"], "accuracy")
    return model, loss


def as_photos(part, rows):
    """Twice the size, in three channels, and scaled as ImageNet's pictures were."""
    pixels = (part["data"][:rows].astype(np.float32) / 255 - 0.45) / 0.225
    return {"data": pixels.repeat(3, 1).repeat(SIDE // 28, 2).repeat(SIDE // 28, 3), "label": part["label"][:rows]}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onnx", type=Path, default=Path("resnet18.onnx"), help="made if it does not exist")
    parser.add_argument("--data", help="a folder with Fashion-MNIST's four files")
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args(argv)
    if not options.onnx.exists():
        write_resnet18(options.onnx)
    train, test = (as_photos(part, options.rows) for part in load_fashion_mnist(options.data))
    trainer = Trainer(*build_model(options.onnx), seed=0)
    history = trainer.fit(train, batch_size=32, epochs=options.epochs, validation=test, metrics=["accuracy"])
    print(f"Test accuracy: {history['val_accuracy'][-1]:.1%}")
    return history


if __name__ == "__main__":
    main()
