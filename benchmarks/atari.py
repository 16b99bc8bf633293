"""pqn on Breakout without sticky actions: its time to a mean of 10 beside Stable-Baselines3's, and then on to 32.

A peer is stopped at ENOUGH times our time, so its own is then a lower bound. atari.py [PPO] [DQN] chooses the peers.
"""

import sys
import tempfile

from harness import ours, peer, show, verb

ENOUGH = 3.1
# fmt: off
ZOO = {  # From RL Baselines3 Zoo's ppo.yml and dqn.yml. Schedules are for 10 million steps.
    "PPO": {"n_envs": 8, "n_steps": 128, "n_epochs": 4, "batch_size": 256, "learning_rate": 2.5e-4,
            "clip_range": 0.1, "vf_coef": 0.5, "ent_coef": 0.01},
    "DQN": {"buffer_size": 100_000, "learning_rate": 1e-4, "batch_size": 32, "learning_starts": 100_000,
            "target_update_interval": 1000, "train_freq": 4, "exploration_fraction": 0.1,
            "exploration_final_eps": 0.01},
}
# fmt: on

with tempfile.TemporaryDirectory() as folder:
    settings = "--set=env.repeat_action_probability=0", "--set=episodes=30", "--set=video=false"
    first = ours("ALE/Breakout-v5", "--algo=pqn", "--target=10", "--minutes=30", *settings, out=folder)
    mine = show("Optomotor, to 10", [first])
    show("Optomotor, on to 32", [verb("resume", folder, "--target=32")])
for algo in sys.argv[1:] or ZOO:
    show(f"SB3 {algo}, to 10", [peer("peers", "atari.py", algo=algo, target=10, limit=ENOUGH * mine, **ZOO[algo])])
