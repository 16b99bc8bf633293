"""Train one Stable-Baselines3 or SBX model to a target, and print its time as JSON.

The clock runs from process start and stops during checks. The checks are Optomotor's own rule.
"""

import time

START = time.perf_counter() - time.process_time()

import importlib  # noqa: E402
import json  # noqa: E402
import sys  # noqa: E402
from typing import Any  # noqa: E402

import gymnasium as gym  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402


def make(task: str) -> gym.Env:
    return gym.make(task, render_mode=None, disable_env_checker=True)


class Checks(BaseCallback):
    def __init__(self, task: str, target: float, limit: float) -> None:
        super().__init__()
        self.task, self.target, self.limit = task, target, limit
        self.paused, self.next_check, self.episodes = 0.0, 1000, 10**6
        self.envs: list[gym.Env] = []
        self.seconds: float | None = None

    def clock(self) -> float:
        return time.perf_counter() - START - self.paused

    def _on_step(self) -> bool:
        return self.seconds is None and self.clock() < self.limit

    def _on_rollout_start(self) -> None:
        if self.num_timesteps < self.next_check:
            return
        now, start = self.clock(), time.perf_counter()
        from optomotor.control.scoring import STAGES, staged_check

        if staged_check(lambda done, more: self.play(more), STAGES, self.target).met:
            self.seconds = now
        self.next_check = self.num_timesteps + max(500, 0.04 * self.num_timesteps)
        self.paused += time.perf_counter() - start

    def play(self, count: int) -> Any:
        from optomotor.control.experience import Episodes

        self.envs += [make(self.task) for _ in range(count - len(self.envs))]
        seen = np.array([env.reset(seed=self.episodes + i)[0] for i, env in enumerate(self.envs[:count])])
        self.episodes += count
        returns, lengths, going = np.zeros(count), np.zeros(count, int), set(range(count))
        normaliser = self.model.get_vec_normalize_env()
        while going:
            inputs = normaliser.normalize_obs(seen) if normaliser else seen
            actions = self.model.predict(inputs, deterministic=True)[0]
            for i in sorted(going):
                seen[i], reward, terminated, truncated, _ = self.envs[i].step(actions[i])
                returns[i], lengths[i] = returns[i] + reward, lengths[i] + 1
                if terminated or truncated:
                    going.remove(i)
        return Episodes(returns, lengths)


def main(library: str, algo: str, task: str, target: float, seed: int, limit: float, settings: dict) -> None:
    torch.set_num_threads(settings.pop("threads", 1))
    steps = settings.pop("n_timesteps")
    env: Any = DummyVecEnv([lambda: make(task)] * settings.pop("n_envs", 1))
    if settings.pop("normalize", False):
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99))
    for name, value in settings.items():
        if isinstance(value, str) and value.startswith("lin_"):
            settings[name] = lambda left, first=float(value[4:]): first * left
    if activation := settings.get("policy_kwargs", {}).get("activation_fn"):
        settings["policy_kwargs"]["activation_fn"] = getattr(torch.nn, activation)
    model = getattr(importlib.import_module(library), algo)("MlpPolicy", env, seed=seed, **settings)
    checks = Checks(task, target, limit)
    model.learn(steps, checks)
    score = float(checks.play(100).returns.mean()) if checks.seconds else None
    print(json.dumps({"seconds_to_target": checks.seconds, "steps": model.num_timesteps, "score": score}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
