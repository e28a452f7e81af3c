"""examples/char_lstm.py in PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F


def build_model(units=128, depth=2, embedding=64):
    words, lstm = nn.Embedding(256, embedding), nn.LSTM(embedding, units, depth, batch_first=True)
    logits = nn.Linear(units, 256)
    table = {"params": words.parameters(), "lr": 3e-2, "weight_decay": 0}
    optimizer = torch.optim.AdamW([table, {"params": [*lstm.parameters(), *logits.parameters()]}], 1e-2, fused=True)

    def loss(tokens):
        return F.cross_entropy(logits(lstm(words(tokens))[0])[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    return nn.ModuleList([words, lstm, logits]), loss, [optimizer]
