"""Train Stable-Baselines3 on Breakout until its last 30 training games meet a target, then score 30 fresh ones."""

import time

START = time.perf_counter() - time.process_time()

import json  # noqa: E402
import sys  # noqa: E402
from typing import Any  # noqa: E402

import ale_py  # noqa: E402, F401
import numpy as np  # noqa: E402
import stable_baselines3  # noqa: E402
from stable_baselines3.common.env_util import make_atari_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import VecFrameStack  # noqa: E402


def games(count: int, seed: int) -> VecFrameStack:
    rules = {"frameskip": 1, "repeat_action_probability": 0.0, "render_mode": None}
    return VecFrameStack(make_atari_env("ALE/Breakout-v5", count, seed, env_kwargs=rules), 4)


def main(algo: str, target: float, limit: float, n_envs: int = 1, **settings: Any) -> None:
    model = getattr(stable_baselines3, algo)("CnnPolicy", games(n_envs, 0), seed=0, stats_window_size=30, **settings)

    def going(*_: Any) -> bool:
        returns = [game["r"] for game in model.ep_info_buffer]
        return time.perf_counter() - START < limit and (len(returns) < 30 or np.mean(returns) < target)

    model.learn(10_000_000, going)
    seconds = time.perf_counter() - START
    score = evaluate_policy(model, games(6, 1000), 30, deterministic=algo == "DQN")[0]
    reached = seconds if seconds < limit else None
    print(json.dumps({"seconds_to_target": reached, "steps": model.num_timesteps, "score": float(score)}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
