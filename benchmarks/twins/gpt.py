"""examples/gpt.py in PyTorch, with cached keys and values for sampling."""

import torch
from torch import nn
from torch.nn import functional as F


def rotated(x, cos, sin):
    return x * cos + x.roll(x.shape[-1] // 2, -1) * sin


class Block(nn.Module):
    def __init__(self, units, heads):
        super().__init__()
        self.heads, self.norm1 = heads, nn.RMSNorm(units, 1e-6)
        self.q, self.k, self.v, self.out = (nn.Linear(units, units) for _ in range(4))
        self.norm2 = nn.RMSNorm(units, 1e-6)
        self.gate, self.up = (nn.Linear(units, units * 8 // 3, bias=False) for _ in range(2))
        self.down = nn.Linear(units * 8 // 3, units, bias=False)

    def forward(self, x, turns, cache, start):
        h, end = self.norm1(x), start + x.shape[1]
        q, k, v = (layer(h).unflatten(-1, (self.heads, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = rotated(q, *turns), rotated(k, *turns)
        if cache is not None:
            cache[0, :, :, start:end], cache[1, :, :, start:end] = k, v
            k, v = cache[:, :, :, :end]
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=not start).transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Gpt(nn.Module):
    def __init__(self, units, depth, heads, words):
        super().__init__()
        self.words, self.blocks = nn.Embedding(words, units), nn.ModuleList(Block(units, heads) for _ in range(depth))
        self.norm, self.logits = nn.RMSNorm(units, 1e-6), nn.Linear(units, words)
        half = units // heads // 2
        angles = torch.arange(1024)[:, None] * 1e4 ** (-torch.arange(half) / half)
        self.turns = torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)])

    def forward(self, tokens, caches=None, start=0):
        x, turns = self.words(tokens), self.turns[:, start : start + tokens.shape[1]].unbind()
        for layer, block in enumerate(self.blocks):
            x = block(x, turns, None if caches is None else caches[layer], start)
        return self.logits(self.norm(x))


def build_model(units=96, depth=3, heads=4, words=256):
    net = Gpt(units, depth, heads, words)
    matrices = {x for x in net.blocks.parameters() if x.ndim == 2}
    others = [x for x in net.parameters() if x not in matrices]
    optimizers = [torch.optim.Muon(list(matrices), 0.02, weight_decay=0), torch.optim.AdamW(others, 3e-3, fused=True)]
    return net, lambda tokens: F.cross_entropy(net(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()), optimizers
