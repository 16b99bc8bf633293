"""Gradient descent: the optimiser, and the one loop over minibatches."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optomotor.compiling import compiled

Metrics = dict[str, Any]
Loss = Callable[[Any, Any, Any], tuple[jax.Array, Metrics]]
"""From weights, a minibatch and whatever else it needs, to the loss and what to log."""

LARGEST_GRADIENT = 1.0
_ADAM = optax.chain(optax.clip_by_global_norm(LARGEST_GRADIENT), optax.scale_by_adam(b2=0.99, eps=1e-6))


class Trained(NamedTuple):
    """Weights, and Adam's moments for them."""

    weights: Any
    moments: Any

    @staticmethod
    def fresh(weights: Any) -> "Trained":
        shapes = jax.eval_shape(_ADAM.init, weights)
        return Trained(weights, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

    def stepped(self, gradient: Any, learning_rate: Any) -> "Trained":
        direction, moments = _ADAM.update(gradient, self.moments)
        return Trained(jax.tree.map(lambda w, d: w - learning_rate * d, self.weights, direction), moments)

    def descended(
        self, loss: Loss, batch: Any, context: Any, learning_rate: Any
    ) -> tuple["Trained", Metrics]:
        gradient, metrics = jax.grad(loss, has_aux=True)(self.weights, batch, context)
        return self.stepped(gradient, learning_rate), metrics


def shuffled(rng: np.random.Generator, samples: int, batch_size: int, epochs: int) -> np.ndarray:
    """Rows of indices. Minibatches are of equal size, so the last is never a stray sample or two."""
    batches = max(1, samples // batch_size)
    orders = [rng.permutation(samples)[: samples - samples % batches] for _ in range(epochs)]
    return np.concatenate(orders, dtype=np.int32).reshape(epochs * batches, -1)


def over_minibatches(
    step: Callable[[Any, Any, Any], tuple[Any, Metrics]],
    state: Any,
    data: Any,
    rows: np.ndarray,
    context: Any,
    convolutional: bool,
) -> tuple[Any, Metrics]:
    """Apply `step(state, minibatch, context)` for each row of indices into `data`; average its metrics."""
    if not convolutional:
        return _scanned(step, state, data, rows, context)
    # On a CPU, a convolution's gradient is many times slower inside `lax.scan`.
    logged = []
    for row in rows:
        state, metrics = _single(step, state, data, row, context)
        logged.append(metrics)
    return state, {name: np.mean([metrics[name] for metrics in logged]) for name in logged[0]}


def _take_step(step: Any, state: Any, data: Any, row: jax.Array, context: Any) -> tuple[Any, Metrics]:
    return step(state, jax.tree.map(lambda x: x.at[row].get(mode="promise_in_bounds"), data), context)


_single = compiled(_take_step, static=("step",))


@functools.partial(compiled, static=("step",))
def _scanned(step: Any, state: Any, data: Any, rows: jax.Array, context: Any) -> tuple[Any, Metrics]:
    state, metrics = jax.lax.scan(lambda state, row: _take_step(step, state, data, row, context), state, rows)
    return state, jax.tree.map(jnp.mean, metrics)


def flattened(rollout: Any) -> Any:
    """With the time and copy axes merged."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), rollout)
