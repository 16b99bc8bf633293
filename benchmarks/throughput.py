"""PPO's steps a second on a compiled world, beside Rejax's with equal settings."""

import statistics

from harness import ours, peer

STEPS = 64 * 64 * 400
SETTINGS = (
    "copies=64",
    "horizon=64",
    "epochs=4",
    "batch_size=512",
    "growth=1",
    "hidden=64,64",
    "activation=tanh",
)
REJAX = {
    "num_envs": 64,
    "num_steps": 64,
    "num_epochs": 4,
    "num_minibatches": 8,
    "normalize_observations": True,
}


def our_rate(seed: int) -> float:
    """From the first row of metrics to the last, so without compiling, but with checks and checkpoints."""
    settings = [f"--set={setting}" for setting in (*SETTINGS, "layer_norm=false")]
    rows = ours("gymnax:CartPole-v1", "--steps", STEPS, "--seed", seed, *settings)["rows"]
    return (rows[-1]["steps"] - rows[1]["steps"]) / (rows[-1]["seconds"] - rows[1]["seconds"])


def rejax_rate() -> float:
    network = {"hidden_layer_sizes": (64, 64), "activation": "tanh"}
    return peer("rejax", "rejax_ppo.py", total_timesteps=STEPS, agent_kwargs=network, **REJAX)["rate"]


mine, theirs = map(statistics.median, zip(*[(our_rate(seed), rejax_rate()) for seed in range(5)], strict=True))
print(f"Optomotor {mine:,.0f} steps/s, Rejax {theirs:,.0f}: {mine / theirs:.2f} times as fast")
