"""dqn's and sac's time to a target beside Stable-Baselines3's and SBX's: off_policy.py [TASK...]

A peer is stopped at ENOUGH times our median, so its time is then a lower bound. With --steps,
Stable-Baselines3 runs on to the target, to count the steps that it needs.
"""

import math
import sys

from harness import best_peer, ours, show

SEEDS = range(3)
ENOUGH = {"dqn": 3.5, "sac": 2.5}
WIDE = {"policy_kwargs": {"net_arch": [256, 256]}}
# fmt: off
ZOO = {  # From RL Baselines3 Zoo's dqn.yml and sac.yml.
    "CartPole-v1": ("dqn", 475, WIDE | {
        "n_timesteps": 50_000, "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000,
        "learning_starts": 1000, "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128,
        "exploration_fraction": 0.16, "exploration_final_eps": 0.04}),
    "LunarLander-v3": ("dqn", 200, WIDE | {
        "n_timesteps": 100_000, "learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000,
        "learning_starts": 0, "target_update_interval": 250, "train_freq": 4, "gradient_steps": -1,
        "exploration_fraction": 0.12, "exploration_final_eps": 0.1}),
    "MountainCar-v0": ("dqn", -110, WIDE | {
        "n_timesteps": 120_000, "learning_rate": 4e-3, "batch_size": 128, "buffer_size": 10_000,
        "learning_starts": 1000, "gamma": 0.98, "target_update_interval": 600, "train_freq": 16,
        "gradient_steps": 8, "exploration_fraction": 0.2, "exploration_final_eps": 0.07}),
    "Pendulum-v1": ("sac", -200, {"n_timesteps": 20_000, "learning_rate": 1e-3}),
    "LunarLanderContinuous-v3": ("sac", 200, {
        "n_timesteps": 500_000, "learning_rate": "lin_7.3e-4", "tau": 0.01, "learning_starts": 10_000,
        "policy_kwargs": {"net_arch": [400, 300]}}),
}
# fmt: on

for task in [word for word in sys.argv[1:] if word != "--steps"] or ZOO:
    algo, target, settings = ZOO[task]
    print(f"{algo} on {task}, to {target}")
    arguments = ("--algo", algo, "--target", target, "--steps", 300_000, "--set", "video=false")
    ours(task, "--algo", algo, "--steps", 2000, "--set", "video=false", "--set", "episodes=1")  # Fills the cache.
    mine = show("Optomotor", [ours(task, *arguments, "--seed", seed) for seed in SEEDS])
    constant = {key: float(value[4:]) for key, value in settings.items() if str(value).startswith("lin_")}
    rivals = {
        "SBX": {"library": "sbx", "algo": algo.upper(), "settings": settings | constant},  # It takes no schedule.
        "Stable-Baselines3": {"library": "stable_baselines3", "algo": algo.upper(), "settings": settings},
    }
    if "--steps" in sys.argv:
        best_peer({"Stable-Baselines3": rivals["Stable-Baselines3"]}, task, target, SEEDS, limit=3600)
        continue
    best = best_peer(rivals, task, target, SEEDS, limit=min(ENOUGH[algo] * mine, 600))
    print(f"  {best / mine:.2f} times as fast" if math.isfinite(best) else f"  over {ENOUGH[algo]} times as fast")
