"""Does a policy on pixels learn sooner on an encoder that was learnt without labels than from reward alone?

A bright spot must be steered onto a dim ring, and each step pays the pixels that it gains: about 9 in all at best.
The encoder is an autoencoder's, from pictures of random places.
"""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import lab
import numpy as np

import optomotor

SIDE = 24
ALIKE = {"hidden": [128, 128], "gamma": 0.5, "horizon": 24, "learning_rate": 2e-3, "critic_learning_rate": 2e-3}


class Docking(optomotor.World):
    max_steps = 12
    observation_space, action_space = gym.spaces.Box(0, 255, (SIDE, SIDE), np.uint8), gym.spaces.Box(-1, 1, (2,))

    def reset(self, key: Any) -> Any:
        return jax.random.uniform(key, (2, 2), minval=3, maxval=SIDE - 3)  # The spot, and the ring.

    def step(self, state: Any, action: Any, key: Any) -> Any:
        spot, ring = jnp.clip(state[0] + 1.5 * action, 1, SIDE - 1), state[1]
        return state.at[0].set(spot), jnp.linalg.norm(state[0] - ring) - jnp.linalg.norm(spot - ring), False

    def observe(self, state: Any) -> Any:
        spot, ring = (jnp.linalg.norm(np.indices((SIDE, SIDE)).T - place, axis=-1) for place in state)
        return jnp.maximum(255 * jnp.clip(2.5 - spot, 0, 1), 130 * jnp.clip(1.3 - jnp.abs(ring - 3), 0, 1))


world, (left, right), scores = Docking(), lab.panels(2), {}
keys = jax.random.split(jax.random.key(0), 5000)
pictures = np.asarray(jax.vmap(lambda key: world.observe(world.reset(key)))(keys), np.uint8)
for place, name in enumerate(("reward alone", "frozen encoder")):
    scores[name] = []
    for seed in lab.SEEDS:
        coder = lab.train(pictures, "autoencoder", 800, network="dense", code=16, seed=seed) if place else None
        run = lab.train(world, "ppo", 30_000, seed=seed, video=False, **ALIKE, encoder=coder)
        left.plot(*lab.logged(run, "steps", "return"), color=f"C{place}", alpha=0.6, label=None if seed else name)
        scores[name].append(run.score)
left.set(xlabel="steps", ylabel="return in training")
left.legend()
lab.dots(right, scores, "score")
lab.save()
