"""Steps a second on gymnax, with equal settings: ppo beside Rejax and es beside evosax. throughput.py [ppo] [es]"""

import statistics
import sys

from harness import ours, peer

PPO_STEPS, GENERATIONS = 64 * 64 * 400, 600
# fmt: off
PAIRS = {
    "ppo": (
        ["gymnax:CartPole-v1", f"--steps={PPO_STEPS}"],
        "copies=64 horizon=64 epochs=4 batch_size=512 growth=1 hidden=64,64 activation=tanh layer_norm=false",
        "rejax_ppo.py",
        {"total_timesteps": PPO_STEPS, "num_envs": 64, "num_steps": 64, "num_epochs": 4, "num_minibatches": 8,
         "normalize_observations": True, "agent_kwargs": {"hidden_layer_sizes": (64, 64), "activation": "tanh"}},
    ),
    "es": (  # Pendulum's episodes are all of one length, so neither side counts steps past an episode's end.
        ["gymnax:Pendulum-v1", "--algo=es", f"--steps={GENERATIONS * 256 * 200}"],
        "population=256 hidden=16",
        "evosax_es.py",
        {"task": "Pendulum-v1", "length": 200, "population": 256, "generations": GENERATIONS},
    ),
}
# fmt: on


def our_rate(words: list[str], settings: str, seed: int) -> float:
    """From the second row of metrics to the last, so without compiling, but with checks and checkpoints."""
    rows = ours(*words, "--seed", seed, *(f"--set={setting}" for setting in settings.split()))["rows"]
    return (rows[-1]["steps"] - rows[1]["steps"]) / (rows[-1]["seconds"] - rows[1]["seconds"])


for algo in sys.argv[1:] or PAIRS:
    words, settings, script, theirs = PAIRS[algo]
    rates = [(our_rate(words, settings, seed), peer("rejax", script, **theirs)["rate"]) for seed in range(3)]
    mine, rival = map(statistics.median, zip(*rates, strict=True))
    print(f"{algo}: {mine:,.0f} steps/s, and {script} {rival:,.0f}: {mine / rival:.2f} times as fast", flush=True)
