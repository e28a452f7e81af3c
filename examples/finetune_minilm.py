"""Fine-tune all-MiniLM-L6-v2 to tell which module of Python's library a docstring is from, and export it as ONNX.

It needs the `torch` extra, transformers and onnxruntime. With --lora, only adapters and the new head are trained.
"""

import inspect
import sys

import numpy as np
import onnxruntime
from transformers import AutoModel, AutoTokenizer

from netbuilder import Trainer, UseOptimizer, UseOverrider, brew, interop
from netbuilder.compression import LoRA
from netbuilder.optimizer import AdamWOptimizer, Frozen

NAME, MODULES = "sentence-transformers/all-MiniLM-L6-v2", ["decimal", "logging", "mailbox", "os", "socket", "tarfile"]
PAD, lora = {"input_ids": 0, "attention_mask": 0}, "--lora" in sys.argv

labels = {}
for label, library in enumerate(map(__import__, MODULES)):
    for owner in (library, *filter(inspect.isclass, vars(library).values())):
        labels |= {x.__doc__: label for x in vars(owner).values() if inspect.isroutine(x) and len(x.__doc__ or "") > 40}
tokens = AutoTokenizer.from_pretrained(NAME)(list(labels), truncation=True, max_length=64)
columns = {name: [np.array(row) for row in tokens[name]] for name in PAD} | {"label": list(labels.values())}
train = {name: [x for place, x in enumerate(rows) if place % 5] for name, rows in columns.items()}
test = {name: rows[::5] for name, rows in columns.items()}

module, examples = AutoModel.from_pretrained(NAME).train(), dict.fromkeys(PAD, np.ones((2, 8), np.int64))
tags = {"*.query.weight": "ADAPT", "*.value.weight": "ADAPT"}
optimizers = {"LORA": AdamWOptimizer(lr=2e-3), "DEFAULT": Frozen()} if lora else AdamWOptimizer(lr=1e-4)
with UseOverrider({"ADAPT": LoRA(rank=8) if lora else None}), UseOptimizer(optimizers):
    model = interop.from_torch(module, examples, outputs=["pooler_output"], tags=tags)
with UseOptimizer(AdamWOptimizer(lr=1e-2)):
    logits = brew.linear(model, "pooler_output", "logits", len(MODULES))
brew.accuracy(model, [logits, "label"], "accuracy")
trainer = Trainer(model, brew.cross_entropy(model, logits, "label", "loss"), seed=0)
history = trainer.fit(train, batch_size=16, epochs=3, pad=PAD, metrics=["accuracy"], validation=test)

interop.export_onnx(trainer, "minilm.onnx", logits)
session, ours = onnxruntime.InferenceSession("minilm.onnx"), trainer.predict(test, logits, pad=PAD)
theirs = [session.run(None, {name: test[name][i][None] for name in PAD})[0][0] for i in range(len(ours))]
print(f"Held-out accuracy {history['val_accuracy'][-1]:.1%}; onnxruntime differs by {abs(ours - theirs).max():.1e}")
