"""PPO learns to steer a sliding puck to the centre of a table and to keep it there."""

import argparse

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew
from netbuilder import graph as g
from netbuilder.optimizer import AdamWOptimizer

PUSHES = np.float32([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
STEPS, DISCOUNT, CLIP = 40, 0.9, 0.2


def move(state, action):
    """The next places and speeds of many pucks, and their rewards: minus the distance from the centre."""
    speed = 0.9 * state[:, 2:] + 0.05 * PUSHES[action]
    place = np.clip(state[:, :2] + speed, -1, 1)
    return np.hstack([place, speed]), -np.linalg.norm(place, axis=1)


def play(trainer, random, pucks=64):
    """One game for each puck, as rows to train on, and the mean distance from the centre at its end."""
    state, steps = np.float32(random.uniform(-1, 1, (pucks, 4)) * [1, 1, 0, 0]), []
    for _ in range(STEPS):
        logs, value = trainer.predict({"state": state}, ["logs", "value"])
        action = np.argmax(logs + random.gumbel(size=logs.shape), axis=1)
        following, reward = move(state, action)
        steps.append({"state": state, "action": action, "old_log": logs[range(pucks), action], "return": reward})
        state, steps[-1]["advantage"] = following, -value
    future = trainer.predict({"state": state}, "value")
    for step in reversed(steps):
        future = step["return"] = step["return"] + DISCOUNT * future
        step["advantage"] += future
    rows = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
    rows["advantage"] = (rows["advantage"] - rows["advantage"].mean()) / rows["advantage"].std()
    return rows, -reward.mean()


def build_model(units=64):
    """The model and its loss. `logs` holds the logarithm of each push's probability, and `value` the return to come."""
    model = ModelHelper("ppo")
    state, action = model.input("state", ["batch", 4]), model.input("action", ["batch"], "int32")
    old_log, advantage, wanted = (model.input(name, ["batch"]) for name in ("old_log", "advantage", "return"))
    with UseOptimizer({"WEIGHT": AdamWOptimizer(lr=3e-3), "BIAS": AdamWOptimizer(lr=3e-3, weight_decay=0)}):
        actor, critic = (g.tanh(brew.linear(model, state, name, units)) for name in ("actor", "critic"))
        logs = g.log_softmax(brew.linear(model, actor, "pushes", len(PUSHES))).named("logs")
        value = brew.linear(model, critic, "values", 1)[:, 0].named("value")
    ratio = g.exp(g.take_along_axis(logs, action[:, None])[:, 0] - old_log)
    gain = g.minimum(ratio * advantage, g.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage).mean()
    return model, (brew.mse(model, value, wanted) - gain).named("loss")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, default=40)
    options = parser.parse_args(argv)

    trainer, random, distances = Trainer(*build_model(), seed=0), np.random.default_rng(0), []
    for _ in range(options.games):
        rows, distance = play(trainer, random)
        trainer.fit(rows, batch_size=256, epochs=4, progress=False)
        distances.append(distance)
    print(f"At the end of a game, the puck lay {distances[0]:.2f} from the centre at first, and now {distance:.2f}.")
    return distances


if __name__ == "__main__":
    main()
