"""examples/pinn.py in PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F

from examples.pinn import DIFFUSIVITY


def build_model(units=32, depth=3):
    hidden = [layer for width in [2] + [units] * (depth - 1) for layer in (nn.Linear(width, units), nn.Tanh())]
    net = nn.Sequential(*hidden, nn.Linear(units, 1))
    weights, biases = ([x for x in net.parameters() if x.ndim == rank] for rank in (2, 1))
    optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}], 5e-3, fused=True)

    def loss(points):
        x, t = points.requires_grad_().unbind(1)
        u = torch.sin(torch.pi * x) + t * x * (1 - x) * net(points)[:, 0]
        (slopes,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        u_xx = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)[0][:, 0]
        return F.mse_loss(slopes[:, 1], DIFFUSIVITY * u_xx)

    return net, loss, [optimizer]
