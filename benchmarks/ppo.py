"""PPO's time to a target beside Stable-Baselines3's: python benchmarks/ppo.py [TASK...]"""

import statistics
import sys

from harness import best_peer, ours, show

SEEDS = range(5)
TARGETS = {"CartPole-v1": 475, "Acrobot-v1": -100, "Pendulum-v1": -200, "LunarLander-v3": 200}
# fmt: off
ZOO = {  # From RL Baselines3 Zoo's ppo.yml.
    "CartPole-v1": {"n_envs": 8, "n_timesteps": 100_000, "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8,
                    "gamma": 0.98, "n_epochs": 20, "learning_rate": "lin_0.001", "clip_range": "lin_0.2"},
    "Acrobot-v1": {"n_envs": 16, "n_timesteps": 1_000_000, "normalize": True, "n_steps": 256, "gae_lambda": 0.94,
                   "n_epochs": 4},
    "Pendulum-v1": {"n_envs": 4, "n_timesteps": 100_000, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3,
                    "use_sde": True, "sde_sample_freq": 4},
    "LunarLander-v3": {"n_envs": 16, "n_timesteps": 1_000_000, "n_steps": 1024, "batch_size": 64,
                       "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01},
}
# Optomotor's defaults, as far as Stable-Baselines3 has them. It has no rising discount, so each task
# gets the end of the range that suits it.
SHARED = {"n_envs": 16, "n_timesteps": 1_000_000, "normalize": True, "n_steps": 64, "batch_size": 128,
          "learning_rate": 1.5e-3, "policy_kwargs": {"activation_fn": "ReLU"}}
DISCRETE = SHARED | {"n_epochs": 6, "clip_range": 0.2, "gae_lambda": 0.97}
OURS = {
    "CartPole-v1": DISCRETE | {"gamma": 0.985},
    "Acrobot-v1": DISCRETE | {"gamma": 0.985},
    "Pendulum-v1": SHARED | {"n_epochs": 10, "clip_range": 0.3, "gamma": 0.95},
    "LunarLander-v3": DISCRETE | {"gamma": 0.995},
}
# fmt: on

ratios = []
for task in sys.argv[1:] or TARGETS:
    print(f"{task}, to {TARGETS[task]}")
    target = ("--target", TARGETS[task])
    ours(task, *target, "--seed", 99)  # Fills the compile cache.
    warm = show("Optomotor", [ours(task, *target, "--seed", seed) for seed in SEEDS])
    cold = show("Optomotor, empty cache", [ours(task, *target, "--seed", seed, cold=True) for seed in SEEDS])
    # The likelier winner goes first, since its time is the limit for the other.
    rivals = {
        f"SB3, {label} settings": {"library": "stable_baselines3", "algo": "PPO", "settings": settings}
        for label, settings in sorted({"Zoo's": ZOO[task], "our": OURS[task]}.items(), reverse=task != "Acrobot-v1")
    }
    best = best_peer(rivals, task, TARGETS[task], SEEDS, limit=60)
    print(f"  {best / warm:.2f} times as fast; {best / cold:.2f} with an empty cache")
    ratios.append(best / warm)
print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f} times as fast")
