"""Print the steps a second of evosax's OpenAI ES on a gymnax task, all in one scan, compiling not counted."""

import json
import sys
import time
from typing import Any

import jax
from evosax.algorithms import Open_ES
from evosax.problems import GymnaxProblem
from evosax.problems.networks import MLP, tanh_output_fn


def main(task: str, length: int, population: int, generations: int) -> None:
    policy = MLP(layer_sizes=(16, 1), output_fn=tanh_output_fn)
    problem = GymnaxProblem(env_name=task, policy=policy, episode_length=length, num_rollouts=1)
    key = jax.random.key(0)
    solution = problem.sample(key)
    strategy = Open_ES(population_size=population, solution=solution)
    settings = strategy.default_params

    def generation(carried: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        (state, problem_state), keys = carried, jax.random.split(key, 3)
        members, state = strategy.ask(keys[0], state, settings)
        fitness, problem_state, _ = problem.eval(keys[1], members, problem_state)
        return (strategy.tell(keys[2], members, -fitness, state, settings)[0], problem_state), fitness.mean()

    inputs = (strategy.init(key, solution, settings), problem.init(key)), jax.random.split(key, generations)
    run = jax.jit(lambda *inputs: jax.lax.scan(generation, *inputs)).lower(*inputs).compile()
    start = time.perf_counter()
    jax.block_until_ready(run(*inputs))
    print(json.dumps({"rate": generations * population * length / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
