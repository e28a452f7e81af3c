"""The examples beside their twins, from the same weights: a training step that returns its loss, and sampling."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.report import Report
from benchmarks.settings import Settings

Action = Callable[[], float]
"""Does the timed work, and returns a number that all engines must agree on."""

_HEADINGS = {"work": "work", "label": "engine", "microseconds": "µs", "ratio": "netbuilder is faster by", "note": ""}
_SAMPLED_TOKENS = 200
_SAMPLED_GPT = {"units": 192, "depth": 4, "heads": 6, "words": 4096}


def twins(name: str, threads: int | None = None, **sizes: int) -> tuple[Any, Any, Any, Any]:
    """An example's trainer; and its twin's module with the same weights, its loss, and its optimizers."""
    import torch

    from netbuilder import Trainer

    trainer = Trainer(*import_module(f"examples.{name}").build_model(**sizes), seed=0, threads=threads)
    net, loss, optimizers = import_module(f"benchmarks.twins.{name}").build_model(**sizes)
    with torch.no_grad():
        for theirs, ours in zip(net.parameters(), trainer.get_params().values(), strict=True):
            theirs.copy_(torch.from_numpy(ours))
    return trainer, net, loss, optimizers


def torch_step(loss: Any, optimizer: Any, *arrays: np.ndarray) -> Action:
    import torch

    tensors = [torch.from_numpy(array) for array in arrays]
    trained = [x for group in optimizer.param_groups for x in group["params"]]

    def step() -> float:
        optimizer.zero_grad()
        (value := loss(*tensors)).backward(inputs=trained)
        optimizer.step()
        return value.item()

    return step


def _pinn(settings: Settings) -> dict[str, Action]:
    trainer, _, loss, (optimizer,) = twins("pinn", settings.threads)
    data = import_module("examples.pinn").make_data(256)
    actions = {"netbuilder": lambda: trainer.step(data), "PyTorch": torch_step(loss, optimizer, data["points"])}
    if settings.is_installed("jax"):
        actions["JAX"] = import_module("benchmarks.twins.pinn_jax").make_step(trainer.get_params().values(), data)
    return actions


def _wgan(settings: Settings) -> dict[str, Action]:
    trainer, _, losses, optimizers = twins("wgan", settings.threads)
    data = import_module("examples.wgan").make_data(256)
    noise = {"noise": data["noise"]}
    critic, generator = (
        torch_step(losses[1], optimizers[1], *data.values()),
        torch_step(losses[0], optimizers[0], noise["noise"]),
    )
    return {
        "netbuilder": lambda: trainer.step(data, only="critic*") + trainer.step(noise, "generator_loss", "generator*"),
        "PyTorch": lambda: critic() + generator(),
    }


def _sampling(settings: Settings) -> dict[str, Action]:
    import torch

    trainer, net, _, _ = twins("gpt", settings.threads, **_SAMPLED_GPT)
    units, depth, heads, _ = _SAMPLED_GPT.values()
    stream, caches = trainer.stream("logits"), torch.zeros(depth, 2, 1, heads, _SAMPLED_TOKENS, units // heads)

    def ours() -> float:
        stream.reset()
        token = np.ones((1, 1), np.int32)
        for _ in range(_SAMPLED_TOKENS):
            token[0] = (logits := stream({"tokens": token})).argmax()
        return float(logits.max())

    @torch.inference_mode()
    def theirs() -> float:
        token = torch.ones((1, 1), dtype=torch.int64)
        for position in range(_SAMPLED_TOKENS):
            token = (logits := net(token, caches, position)).argmax(-1)
        return logits.max().item()

    return {"netbuilder": ours, "PyTorch": theirs}


_WORKS = {"pinn: one step": _pinn, "wgan: a step of each half": _wgan, f"sampling: {_SAMPLED_TOKENS} tokens": _sampling}


def _seconds_in_turns(actions: dict[str, Action], settings: Settings) -> dict[str, float]:
    times: dict[str, list[float]] = {label: [] for label in actions}
    for _ in range(settings.rounds):
        for label, action in actions.items():
            time.sleep(0.02)  # The last engine's threads spin for a while after their work.
            start, count = time.perf_counter(), 0
            while (taken := time.perf_counter() - start) < settings.seconds / settings.rounds:
                action()
                count += 1
            times[label].append(taken / count)
    return {label: statistics.median(each) for label, each in times.items()}


def examples(settings: Settings) -> Report:
    """Needs PyTorch. The third result of each engine must be netbuilder's, so the updates are compared too."""
    report = Report("Examples", _HEADINGS)
    if not settings.is_installed("torch"):
        return report
    torch = import_module("torch")
    torch.set_num_threads(settings.threads)
    torch.set_flush_denormal(True)
    for work, make in _WORKS.items():
        actions = make(settings)
        results = {label: [action() for _ in range(3)][-1] for label, action in actions.items()}
        seconds = _seconds_in_turns(actions, settings)
        for label, result in results.items():
            failed = not math.isclose(result, results["netbuilder"], rel_tol=1e-3)
            note = f"gives {result:g}, not {results['netbuilder']:g}" if failed else None
            values = work, label, seconds[label] * 1e6, seconds[label] / seconds["netbuilder"], note
            report.rows.append({**dict(zip(_HEADINGS, values, strict=True)), "failed": failed})
    return report
