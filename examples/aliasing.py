"""Where states look alike, does a greedy Q policy fail, and does policy gradient find the best stochastic one?

This is Sutton and Barto's short corridor. Its three squares look the same, and in the middle one left and right are
swapped. Each step costs 1. Going right with chance p is worth (2p − 4) / (p·(1 − p)), which is best at 2 − √2.
"""

from typing import Any

import gymnasium as gym
import jax.numpy as jnp
import lab
import numpy as np

import optomotor


class Corridor(optomotor.World):
    max_steps = 100
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, key: Any) -> Any:
        return jnp.array(0)

    def step(self, state: Any, action: Any, key: Any) -> Any:
        state = jnp.maximum(state + (2 * action - 1) * jnp.where(state == 1, -1, 1), 0)
        return state, -1.0, state == 3

    def observe(self, state: Any) -> Any:
        return 0


world, axes, chances = Corridor(), lab.panels(), np.linspace(0.04, 0.97, 100)
axes.plot(chances, (2 * chances - 4) / (chances * (1 - chances)), color="grey", label="theory")
for algo, sampled, own in (("q-table", False, {}), ("reinforce", True, {"hidden": [], "learning_rate": 0.02})):
    runs = [lab.train(world, algo, 400_000, gamma=1, seed=seed, video=False, **own) for seed in lab.SEEDS]
    models = [run.model for run in runs]
    rights = [
        np.mean([model.predict(0, deterministic=not sampled) for _ in range(100 if lab.QUICK else 10_000)])
        for model in models
    ]
    returns = [optomotor.eval(run, world, episodes=5000, deterministic=not sampled).score for run in runs]
    lab.say(f"chance of going right: {algo}", rights)
    lab.say(f"return: {algo}", returns)
    axes.plot(rights, returns, "o", label=algo)
axes.set(xlabel="chance of going right", ylabel="return")
axes.legend()
lab.save()
