"""What a Stable-Baselines3 user does for each verb, with the settings that were its fastest in ppo.py."""

import json
import sys

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

SETTINGS = {"n_steps": 64, "batch_size": 128, "learning_rate": 1.5e-3, "n_epochs": 6, "gae_lambda": 0.97}


def main(verb: str, task: str, run: str, steps: int = 0, episodes: int = 100) -> float:
    torch.set_num_threads(1)
    copies = make_vec_env(task, 16, 0, env_kwargs={"render_mode": None, "disable_env_checker": True})
    env = VecNormalize(copies) if verb == "train" else VecNormalize.load(f"{run}.pkl", copies)
    model = PPO("MlpPolicy", env, **SETTINGS) if verb == "train" else PPO.load(run, env)
    if steps:
        model.learn(steps).save(run)
        env.save(f"{run}.pkl")
    env.training = env.norm_reward = False
    return float(evaluate_policy(model, env, episodes)[0])


print(json.dumps({"score": main(**json.loads(sys.argv[1]))}))
