"""Does the discount change which policy is best?

One step to the left pays 1, and six steps to the right pay 10. So the far prize is better where γ⁵·10 > 1.
"""

from typing import Any

import gymnasium as gym
import jax.numpy as jnp
import lab

import optomotor


class TwoPrizes(optomotor.World):
    max_steps = 30
    observation_space, action_space = gym.spaces.Discrete(8), gym.spaces.Discrete(2)

    def reset(self, key: Any) -> Any:
        return jnp.array(1)

    def step(self, state: Any, action: Any, key: Any) -> Any:
        state = state + 2 * action - 1
        return state, 1.0 * (state == 0) + 10.0 * (state == 7), (state == 0) | (state == 7)

    def observe(self, state: Any) -> Any:
        return state


world, axes = TwoPrizes(), lab.panels()
for gamma in lab.some([0.3, 0.5, 0.6, 0.62, 0.64, 0.66, 0.8, 0.95]):
    runs = [
        lab.train(world, "q-table", 150_000, gamma=gamma, epsilon=0.5, seed=seed, video=False) for seed in lab.SEEDS
    ]
    lab.say(f"the prize that is taken with gamma {gamma}", [run.score for run in runs])
    axes.plot([gamma] * len(runs), [run.score for run in runs], "o", color="C0")
axes.axvline(0.1**0.2, color="C1", label="where theory puts the change")
axes.set(xlabel="discount", ylabel="the prize that the learnt policy takes")
axes.legend()
lab.save()
