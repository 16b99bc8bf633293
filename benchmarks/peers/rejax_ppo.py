"""Print the steps a second of Rejax's PPO on gymnax's CartPole, compiling not counted."""

import json
import sys
import time

import jax
from rejax import PPO

settings = json.loads(sys.argv[1])
steps = settings["total_timesteps"]
algorithm = PPO.create(env="CartPole-v1", eval_freq=steps, skip_initial_evaluation=True, **settings)
algorithm = algorithm.replace(eval_callback=lambda *_: ())
start = time.perf_counter()
train = jax.jit(algorithm.train).lower(jax.random.PRNGKey(0)).compile()
compiled = time.perf_counter()
jax.block_until_ready(train(jax.random.PRNGKey(0)))
print(json.dumps({"rate": steps / (time.perf_counter() - compiled), "compile_seconds": compiled - start}))
