"""A policy as an ONNX file."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optomotor.errors import BadInput
from optomotor.exports.signatures import NOISE, Signature, TensorSpec
from optomotor.nets.distributions import Greedy
from optomotor.nets.policy import AnyPolicy, Policy
from optomotor.nets.runtime import Session
from optomotor.nets.table import Table
from optomotor.spaces import Leaf
from optomotor.tasks.policies.model import Model

MASK = "action_mask"
OBSERVATIONS = 128
"""How many made-up observations the file is checked on."""


def policy_signature(policy: AnyPolicy) -> Signature:
    if not policy.deterministic and isinstance(policy.head, Greedy):
        raise BadInput("A Q method learns the actions' values and no distribution, so its file takes the best one.")
    spaces, actions = policy.spaces, policy.spaces.actions
    inputs = [_observation_spec(leaf, spaces.frames) for leaf in spaces.leaves]
    if spaces.masked:
        about = "Optional: true for each action that is allowed."
        inputs.append(TensorSpec(MASK, "bool", (actions.outputs,), about, optional=True))
    if not policy.deterministic:
        inputs.append(TensorSpec(NOISE, "float32", (actions.outputs,), "Random numbers."))
    which = "The best action" if policy.deterministic else "A sampled action"
    bounds = f" From {list(actions.low)} to {list(actions.high)}." if actions.continuous else ""
    return Signature(
        "policy" if isinstance(policy, Policy) else "table",
        inputs,
        [TensorSpec("action", actions.dtype, actions.shape, f"{which}, as the environment takes it.{bounds}")],
        functools.partial(_differences, Model(policy), inputs),
        function=functools.partial(_act, jax.tree.map(np.asarray, policy)),
        draws=None if policy.deterministic else "normal" if actions.continuous else "uniform",
    )


def _act(policy: AnyPolicy, *inputs: jax.Array) -> list[jax.Array]:
    spaces, actions = policy.spaces, policy.spaces.actions
    observation = list(inputs if policy.deterministic else inputs[:-1])
    count = observation[0].shape[0]
    if spaces.masked and spaces.mask_leaf is not None:
        observation[-1] &= observation[spaces.mask_leaf].reshape(count, actions.outputs) > 0.5
    noise = (
        jnp.zeros((count, actions.outputs))
        if policy.deterministic or isinstance(policy, Table)
        else policy.head.noise_from(inputs[-1])
    )
    return [actions.decode(policy.act(tuple(observation), noise))]


def _observation_spec(leaf: Leaf, frames: int) -> TensorSpec:
    stacked = f"The last {frames} frames, the newest last, and zeros before the first."
    dtype = "int64" if leaf.kind == "categories" else leaf.dtype
    return TensorSpec(leaf.name, dtype, leaf.shape, stacked if frames > 1 else "As the environment gives it.")


def _differences(model: Model, inputs: list[TensorSpec], session: Session) -> Iterator[np.ndarray]:
    spaces, actions, rng = model.spaces, model.spaces.actions, np.random.default_rng(0)
    start, parts = 0, []
    for leaf in spaces.leaves:
        parts.append(_make_up_observations(leaf, model.policy, start, rng))
        start += leaf.features
    feed = {spec.name: part.astype(spec.dtype) for spec, part in zip(inputs, parts, strict=False)}
    observations = [_nest(spaces.leaves, [part[row] for part in parts]) for row in range(OBSERVATIONS)]
    masks: list[np.ndarray | None] = [rng.random((OBSERVATIONS, actions.outputs)) < 0.6] if spaces.masked else []
    if spaces.fire is None:  # Without a mask, `predict` may press an Atari game's FIRE by itself.
        masks.append(None)
    for mask in masks or [np.ones((OBSERVATIONS, actions.outputs), bool)]:
        model.reset(seed=0)
        if not model.deterministic:
            noise = model.policy.noise(np.random.default_rng(0), (OBSERVATIONS,))
            # The file makes Gumbel noise from uniform numbers.
            feed[NOISE] = noise if actions.continuous else np.exp(-np.exp(-noise.astype(float))).astype(np.float32)
        (from_file,) = session(feed | ({MASK: mask} if spaces.masked and mask is not None else {}))
        row_masks = [None] * OBSERVATIONS if mask is None else list(mask)
        predicted = np.array(list(map(model.predict, observations, row_masks)))
        scale = np.ptp(predicted, 0) + 1 if actions.continuous else 1
        yield np.abs(from_file - predicted.astype(float)) / scale


def _make_up_observations(leaf: Leaf, policy: AnyPolicy, start: int, rng: np.random.Generator) -> np.ndarray:
    """Numbers are spread as they were in training."""
    shape = (OBSERVATIONS, *leaf.shape)
    if leaf.kind == "image":
        return (rng.random(shape) * leaf.white).astype(leaf.dtype)
    if leaf.kind == "categories":
        return (rng.integers(leaf.counts, size=(OBSERVATIONS, len(leaf.counts))) + leaf.starts).reshape(shape)
    assert isinstance(policy, Policy)  # A table takes only categories.
    normaliser = policy.normaliser
    own = slice(start, start + leaf.features)
    drawn = rng.normal(
        np.asarray(normaliser.mean)[own], np.sqrt(normaliser.variance)[own], (OBSERVATIONS, leaf.features)
    )
    return drawn.astype(np.float32).reshape(shape)


def _nest(leaves: tuple[Leaf, ...], values: list[np.ndarray]) -> object:
    whole: dict[object, Any] = {}
    for leaf, value in zip(leaves, values, strict=True):
        place, (*above, last) = whole, ("", *leaf.path)
        for key in above:
            place = place.setdefault(key, {})
        place[last] = value
    return whole[""]
