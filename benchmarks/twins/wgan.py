"""examples/wgan.py in PyTorch."""

import torch
from torch import nn

from examples.wgan import NOISE, PENALTY


def build_model(units=64):
    def perceptron(inputs, outputs):
        hidden = [nn.Linear(inputs, units), nn.ReLU(True), nn.Linear(units, units), nn.ReLU(True)]
        return nn.Sequential(*hidden, nn.Linear(units, outputs))

    nets = generator, critic = nn.ModuleList([perceptron(NOISE, 2), perceptron(2, 1)])
    optimizers = [torch.optim.Adam(net.parameters(), 1e-3, (0.5, 0.9), fused=True) for net in nets]

    def critic_loss(real, noise, share):
        with torch.no_grad():
            fake = generator(noise)
        between = (real + share * (fake - real)).requires_grad_()
        (gradient,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        slope = ((gradient**2).sum(1) + 1e-12).sqrt()
        return critic(fake).mean() - critic(real).mean() + PENALTY * ((slope - 1) ** 2).mean()

    return nets, (lambda noise: -critic(generator(noise)).mean(), critic_loss), optimizers
