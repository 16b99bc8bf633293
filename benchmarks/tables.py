"""Policies on small tasks beside the optimum from value iteration. Returns are exact, not sampled."""

import tempfile

import gymnasium as gym
import jax
import numpy as np
from harness import ours

import optomotor
from optomotor.worlds.vacuum.grid import VacuumGrid


def dynamics(task: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """P(s′ and no ending | s, a), the mean reward of (s, a), the first state's distribution, and the time limit."""
    if task == "vacuum-grid":
        world = VacuumGrid()
        states, limit = int(world.observation_space.n), world.max_steps
        moves = jax.device_get(jax.vmap(jax.vmap(world.move, (None, 0)), (0, None))(np.arange(states), np.arange(4)))
        chances = (1 - world.slip) * np.eye(4) + world.slip / 4
        outcomes = [
            [[(p, *(x[s, w] for x in moves)) for w, p in enumerate(row)] for row in chances] for s in range(states)
        ]
        first = np.isin(np.arange(states), world.starts) / len(world.starts)
    else:
        env = gym.make(task)
        outcomes, first, limit = (
            env.unwrapped.P,
            env.unwrapped.initial_state_distrib,
            env.spec.max_episode_steps or 1000,
        )
    rewards = np.zeros((len(first), len(outcomes[0])))
    goes_to = np.zeros((*rewards.shape, len(first)))
    for state, action in np.ndindex(rewards.shape):
        for chance, following, reward, ended in outcomes[state][action]:
            rewards[state, action] += chance * reward
            goes_to[state, action, following] += chance * (not ended)
    return goes_to, rewards, first, limit


def expected_return(task: str, model: optomotor.Model | None = None) -> float:
    """Of the model, which is given no action mask, or without one of the best policy that there is."""
    goes_to, rewards, first, limit = dynamics(task)
    states, values = np.arange(len(first)), np.zeros(len(first))
    actions = model and [model.predict(state) for state in states]
    for _ in range(limit):
        q = rewards + goes_to @ values
        values = q[states, actions] if model else q.max(-1)
    return float(first @ values)


for task in ("vacuum-grid", "FrozenLake-v1", "CliffWalking-v1", "Taxi-v4"):
    found = []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            wall = ours(task, "--algo", "q-table", "--seed", seed, out=folder)["wall"]
            found.append(f"{expected_return(task, optomotor.load(folder)):.4g} in {wall:.1f} s")
    print(f"{task}: optimum {expected_return(task):.4g}; q-table {', '.join(found)}", flush=True)
