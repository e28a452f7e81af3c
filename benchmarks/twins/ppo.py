"""examples/ppo.py in PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F

from examples.ppo import CLIP, PUSHES


def build_model(units=64):
    actor, critic = nn.Linear(4, units), nn.Linear(4, units)
    pushes, values = nn.Linear(units, len(PUSHES)), nn.Linear(units, 1)
    net = nn.ModuleList([actor, critic, pushes, values])
    weights, biases = ([x for x in net.parameters() if x.ndim == rank] for rank in (2, 1))
    optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}], 3e-3, fused=True)

    def loss(state, action, old_log, advantage, wanted):
        logs, value = pushes(actor(state).tanh()).log_softmax(-1), values(critic(state).tanh())[:, 0]
        ratio = (logs.take_along_dim(action[:, None], 1)[:, 0] - old_log).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
        return F.mse_loss(value, wanted) - gain

    return net, loss, [optimizer]
