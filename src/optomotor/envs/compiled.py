"""A vector env of a compiled world. A whole rollout is one `lax.scan`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from optomotor import trees
from optomotor.cluster import Cluster
from optomotor.compiling import compiled
from optomotor.devices import shard_batch
from optomotor.envs.info import Totals
from optomotor.envs.interface import (
    Actor,
    Noise,
    RenderedEpisode,
    Scenes,
    Seeds,
    Transition,
    chunk_length,
    num_eval_envs,
    require_valid,
)
from optomotor.envs.world import World
from optomotor.errors import USER_CODE_ERRORS, BadInput
from optomotor.jsontypes import Json
from optomotor.spaces import Observation, Spaces


class EnvStates(NamedTuple):
    """The state of a vector env. Each array has a leading axis of copies."""

    states: PyTree
    observation: Observation
    ages: jax.Array
    """How many steps each episode has taken."""
    keys: jax.Array
    """The data of each episode's random key."""


class Played(NamedTuple):
    rollout: Transition
    first_states: PyTree
    """The first copy's states, so that rendering an episode needs nothing more compiled."""
    is_finite: jax.Array
    """No observation or reward is NaN or infinite."""


@dataclasses.dataclass(frozen=True)
class StaticWorld:
    """A world as a constant of the compiled code. Equal worlds share that code."""

    world: World = dataclasses.field(compare=False)
    identity: Hashable


jax.tree_util.register_static(StaticWorld)


class Dynamics(eqx.Module):
    """A world's functions for a batch of copies, with the time limit and autoreset."""

    held: StaticWorld | World
    spaces: Spaces = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    @property
    def world(self) -> World:
        return self.held.world if isinstance(self.held, StaticWorld) else self.held

    @compiled
    def start(self, seeds: jax.Array) -> EnvStates:
        return self._reset(jax.vmap(_first_episode_key)(seeds))

    @compiled
    def rollout(self, batch: EnvStates, actor: Actor, noise: jax.Array) -> tuple[EnvStates, Played]:
        def step(batch: EnvStates, noise: jax.Array) -> tuple[EnvStates, tuple[Transition, PyTree]]:
            action = actor.act(batch.observation, noise)
            next_batch, transition = self._step(batch, action)
            first_state = jax.tree.map(lambda x: x[0], batch.states)
            return next_batch, (transition, first_state)

        batch, outputs = jax.lax.scan(step, shard_batch(batch), noise)
        rollout, first_states = outputs
        given = *rollout.observation, *rollout.next_observation, rollout.reward
        is_finite = jnp.array([jnp.isfinite(x).all() for x in given if x.dtype.kind == "f"]).all()
        return batch, Played(rollout, first_states, is_finite)

    def _reset(self, keys: jax.Array) -> EnvStates:
        states = jax.vmap(self.world.reset)(_step_keys(keys, jnp.zeros(len(keys), jnp.int32)))
        states = jax.tree.map(lambda x: x.astype(x.dtype), states)  # Python scalars are weakly typed.
        return EnvStates(states, jax.vmap(self._observe)(states), jnp.zeros(len(keys), jnp.int32), keys)

    def _step(self, batch: EnvStates, action: jax.Array) -> tuple[EnvStates, Transition]:
        ages = batch.ages + 1
        env_action = self.spaces.actions.decode(action)
        states, reward, game_over = jax.vmap(self.world.step)(batch.states, env_action, _step_keys(batch.keys, ages))
        states = jax.tree.map(lambda new, old: new.astype(old.dtype), states, batch.states)
        stepped = EnvStates(states, jax.vmap(self._observe)(states, batch.observation), ages, batch.keys)
        game_over = game_over.astype(bool)
        finished = game_over | (ages >= self.max_steps)
        lives = jax.vmap(self.world.lives)
        lost_life = lives(states) < lives(batch.states)
        terminated = game_over | lost_life

        def autoreset() -> EnvStates:
            next_episode_keys = batch.keys + np.array([1, 0], np.uint32)
            fresh = self._reset(next_episode_keys)
            return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(finished, new, old), fresh, stepped)

        if self.world.skips_last_observation:
            # What a state is worth is judged by its hints, so the view that ends an episode is never drawn.
            next_batch = autoreset()
            next_batch = next_batch._replace(observation=jax.vmap(self._observe)(next_batch.states))
            next_observation = (*next_batch.observation[:-1], stepped.observation[-1])
        else:
            next_batch = jax.lax.cond(finished.any(), autoreset, lambda: stepped)
            next_observation = stepped.observation
        reward = reward.astype(jnp.float32)
        truncated = finished & ~terminated
        transition = Transition(batch.observation, action, reward, terminated, truncated, next_observation, finished)
        return next_batch, transition

    def _observe(self, state: PyTree, previous: Observation | None = None) -> Observation:
        raw = self.world.observe(state)
        parts = [leaf.pick(raw) for leaf in self.spaces.leaves]
        if self.spaces.frames > 1:
            dtype, shape = self.spaces.layout[0]
            stack = previous[0] if previous else jnp.zeros(shape, dtype)
            parts = [jnp.concatenate([stack[1:], parts[0][None]])]
        if self.spaces.hints:
            parts.append(self.world.hints(state))
        if self.spaces.masked:
            parts.append(self._action_mask(state, parts))
        layout = zip(parts, self.spaces.layout, strict=True)
        return tuple(jnp.asarray(part).astype(dtype).reshape(shape) for part, (dtype, shape) in layout)

    def _action_mask(self, state: PyTree, leaves: list[jax.Array]) -> jax.Array:
        world_mask = self.world.action_mask(state)
        mask = (
            jnp.ones(self.spaces.actions.outputs, bool)
            if world_mask is None
            else jnp.ravel(jnp.asarray(world_mask, bool))
        )
        if self.spaces.mask_leaf is None:
            return mask
        return mask & (jnp.ravel(leaves[self.spaces.mask_leaf]) > 0.5)


def _first_episode_key(seed: jax.Array) -> jax.Array:
    """The data of a key: how many episodes this copy has played, and its seed."""
    return jnp.stack([0, seed]).astype(jnp.uint32)


def _step_keys(keys: jax.Array, ages: jax.Array) -> jax.Array:
    """A key for one step of each copy. A world that ignores it pays nothing for it."""
    return jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(keys, impl="threefry2x32"), ages)


class CompiledVectorEnv:
    def __init__(self, name: str, dynamics: Dynamics, num_envs: int) -> None:
        self.name = name
        self.spaces = dynamics.spaces
        self.count = num_envs
        # The time limit is cut into equal parts, so that no steps are made past it.
        num_chunks = math.ceil(dynamics.max_steps / 100)
        self.stretch = math.ceil(dynamics.max_steps / num_chunks)
        self._dynamics = dynamics
        self._batch: EnvStates | None = None
        self._steps = 0

    def restart(self, seeds: Seeds, first: int = 0, playing: int | None = None) -> None:
        episode_seeds = seeds.episode(first + np.arange(self.count))
        self._batch = self._dynamics.start(episode_seeds.astype(np.int32))

    def rollout(self, actor: Actor, noise: np.ndarray) -> Transition:
        self._batch, (rollout, self.first_states, is_finite) = self._dynamics.rollout(self._batch, actor, noise)
        require_valid(self.name, self.spaces, rollout, self._steps, bool(is_finite))
        self._steps += rollout.reward.size
        return rollout

    def take_info(self) -> Totals:
        return {}

    def save(self) -> dict[str, np.ndarray]:
        return trees.to_arrays({"batch": self._batch, "steps": np.array(self._steps)})

    def restore(self, seeds: Seeds, saved: Mapping[str, np.ndarray]) -> bool:
        self.restart(seeds)
        restored: PyTree = trees.from_arrays({"batch": self._batch, "steps": np.array(0)}, saved)
        self._batch = restored["batch"]
        self._steps = int(restored["steps"])
        return True


class CompiledEnvFactory:
    compiled = True
    single = False
    clips_rewards = False

    def __init__(
        self,
        name: str,
        world: World,
        max_steps: int | None = None,
        remote: tuple[Cluster, Callable[[], World]] | None = None,
        trained_with: Spaces | None = None,
    ) -> None:
        """`remote` is a cluster on which the training copies are to live, and a function that makes the world there."""
        self.name = name
        self.world = world
        self.max_steps = max_steps or world.max_steps
        self.remote = remote
        self.cleanups: list[Callable[[], None]] = []
        self.notes: Json = {}
        try:
            state = jax.eval_shape(lambda: world.reset(jax.random.key(0)))
            mask, hints = jax.eval_shape(lambda state: (world.action_mask(state), world.hints(state)), state)
            spaces = _read_spaces(world, masked=mask is not None)
            num_hints = 0 if hints is None else hints.size
            spaces = dataclasses.replace(spaces, hints=num_hints, centred_images=world.centred_images)
            self.spaces = spaces.match_training(trained_with)
            self.action_names = world.action_names
            self.map = world.map()
            held = world if world.traced else StaticWorld(world, _identity(world))
            self._dynamics = Dynamics(held, self.spaces, self.max_steps)
            if not _is_built_in(world):
                self._check_traceable()
        except BadInput:
            raise
        except USER_CODE_ERRORS as error:
            raise BadInput.caused_by(f"{name} cannot be compiled", error) from error

    def make_vector_env(self, count: int) -> CompiledVectorEnv:
        return CompiledVectorEnv(self.name, self._dynamics, count)

    def render_episode(self, actor: Actor, seeds: Seeds, noise: Noise) -> RenderedEpisode:
        return RenderedEpisode(self.world.frames_per_second, self._play_episode(actor, seeds, noise))

    def close(self) -> None:
        while self.cleanups:
            clean_up = self.cleanups.pop()
            clean_up()

    def _check_traceable(self) -> None:
        """Find a mistake in a user's world now, before there is a run folder."""
        actions = self.spaces.actions
        dtype = jnp.float32 if actions.continuous else jnp.int32

        def reset_and_step() -> tuple[EnvStates, Transition]:
            batch = self._dynamics._reset(jnp.zeros((1, 2), jnp.uint32))
            return self._dynamics._step(batch, jnp.zeros((1, actions.size), dtype))

        jax.eval_shape(reset_and_step)

    def _play_episode(self, actor: Actor, seeds: Seeds, noise: Noise) -> Scenes:
        paint = self.world.painter()
        envs = self.make_vector_env(num_eval_envs(self))
        envs.restart(seeds)
        shape = chunk_length(envs), envs.count
        while True:
            rollout = envs.rollout(actor, noise(shape))
            rollout, states = jax.device_get((rollout, envs.first_states))
            for time, finished in enumerate(rollout.finished[:, 0]):
                state = jax.tree.map(lambda x, time=time: x[time], states)
                yield tuple(x[time, 0] for x in rollout.observation), functools.partial(paint, state)
                if finished:
                    return


def _read_spaces(world: World, masked: bool) -> Spaces:
    spaces = Spaces.of(world.observation_space, world.action_space, masked)
    if spaces.images and not _is_built_in(world):
        spaces = spaces.infer_image_scales(world.observe(world.reset(jax.random.key(0))))
    if world.frames == 1:
        return spaces
    if spaces.leaves[0].path or not spaces.images:
        raise BadInput(f"{type(world).__name__} sets frames, so its observation must be a single image.")
    stack = dataclasses.replace(spaces.leaves[0], shape=(world.frames, *spaces.leaves[0].shape))
    return dataclasses.replace(spaces, leaves=(stack,), frames=world.frames)


def _is_built_in(world: World) -> bool:
    return type(world).__module__.startswith("optomotor.")


def _identity(world: World) -> Hashable:
    try:
        return hash(world), world
    except TypeError:
        return id(world)
