"""Q-learning, policy gradient and evolution on the vacuum robot: which is best for each step, and for each second?"""

import lab
import numpy as np

STEPS = {"dqn": 100_000, "ppo": 1_200_000, "es": 2_000_000}
"""Ten to thirty seconds of each."""
LONGEST = 20 if lab.QUICK else 1000

by_steps, by_seconds = lab.panels(2)
for place, (algo, steps) in enumerate(lab.some([*STEPS.items()])):
    runs = [
        lab.train("vacuum", algo, steps, seed=seed, video=False, episodes=64, max_steps=LONGEST) for seed in lab.SEEDS
    ]
    for run in runs:
        made, seconds, returns = lab.logged(run, "steps", "seconds", "return")
        by_steps.semilogx(made, returns, color=f"C{place}", alpha=0.6, label=None if run.seed else algo)
        by_seconds.plot(seconds, returns, color=f"C{place}", alpha=0.6)
    lab.say(f"{algo}: score after {steps:,} steps", [run.score for run in runs])
    lab.say(f"{algo}: seconds", [run.seconds for run in runs])
    if not lab.QUICK and algo != "es":  # Its first generation is longer than that.
        lab.say(
            f"{algo}: training return at 100,000 steps",
            [np.interp(1e5, *lab.logged(r, "steps", "return")) for r in runs],
        )
by_steps.set(xlabel="steps", ylabel="return in training")
by_seconds.set(xlabel="seconds")
by_steps.legend()
lab.save()
