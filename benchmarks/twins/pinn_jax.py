"""examples/pinn.py in JAX. The second derivative is forward over reverse, which is JAX's faster way."""

import jax
import jax.numpy as jnp
import optax

from examples.pinn import DIFFUSIVITY


def loss(params, points):
    def total(points):
        h = points
        for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
            h = jnp.tanh(h @ weight.T + bias)
        x, t = points.T
        return (jnp.sin(jnp.pi * x) + t * x * (1 - x) * (h @ params[-2].T + params[-1])[:, 0]).sum()

    slopes, curvature = jax.jvp(jax.grad(total), [points], [jnp.zeros_like(points).at[:, 0].set(1)])
    return ((slopes[:, 1] - DIFFUSIVITY * curvature[:, 0]) ** 2).mean()


def make_step(arrays, data):
    """A function that takes one step from the parameters `arrays`, and returns the loss."""
    params, points = [jnp.array(x) for x in arrays], jnp.array(data["points"])
    optimizer = optax.adamw(5e-3, weight_decay=0.01, mask=[x.ndim == 2 for x in params])
    state = params, optimizer.init(params)

    def update(state, points):
        value, gradients = jax.value_and_grad(loss)(state[0], points)
        changes, moments = optimizer.update(gradients, state[1], state[0])
        return value, (optax.apply_updates(state[0], changes), moments)

    compiled = jax.jit(update, donate_argnums=0)

    def step():
        nonlocal state
        value, state = compiled(state, points)
        return float(value)

    return step
