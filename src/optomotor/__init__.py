"""Train networks that see and act.

    run = optomotor.train("CartPole-v1", out="runs/pole")
    action = optomotor.load("runs/pole").predict(observation)

Importing this package loads no JAX and changes none of its settings.
"""

import time

PROCESS_START = time.perf_counter() - time.process_time()
"""On the clock of `time.perf_counter`. True in the command line, which has not yet waited for anything."""

import pkgutil  # noqa: E402
from collections.abc import Sequence  # noqa: E402
from typing import TYPE_CHECKING, Any  # noqa: E402

from optomotor.envs.builtin import register_with_gymnasium  # noqa: E402
from optomotor.errors import BadInput, Interrupted, OptomotorError, RunFailed  # noqa: E402

if TYPE_CHECKING:
    from optomotor.algorithms.interface import Algorithm, Clock
    from optomotor.algorithms.minibatches import merge_time_and_copies
    from optomotor.algorithms.returns import discounted_returns
    from optomotor.algorithms.returns import gae as advantages
    from optomotor.algorithms.rollouts import RolloutCollector
    from optomotor.api import eval, export, list, load, predict, predictions, report, resume, sweep, train, watch
    from optomotor.envs.as_gymnasium import WorldEnv
    from optomotor.envs.interface import Transition
    from optomotor.envs.world import World
    from optomotor.nets.network import Architecture, Network
    from optomotor.nets.ops import convolve, max_pool, mean_pool
    from optomotor.nets.policy import Policy
    from optomotor.nets.train_state import TrainState
    from optomotor.run_result import Run
    from optomotor.settings import setting
    from optomotor.spaces import Spaces
    from optomotor.tasks.policies.model import Model

__version__ = "0.5.0"
__all__ = [
    "Algorithm",
    "Architecture",
    "BadInput",
    "Clock",
    "Interrupted",
    "Model",
    "Network",
    "OptomotorError",
    "Policy",
    "RolloutCollector",
    "Run",
    "RunFailed",
    "Spaces",
    "TrainState",
    "Transition",
    "World",
    "WorldEnv",
    "advantages",
    "convolve",
    "discounted_returns",
    "eval",
    "export",
    "list",
    "load",
    "max_pool",
    "mean_pool",
    "merge_time_and_copies",
    "predict",
    "predictions",
    "report",
    "resume",
    "setting",
    "sweep",
    "train",
    "watch",
]
_HOMES = {
    "Algorithm": "algorithms.interface:Algorithm",
    "Architecture": "nets.network:Architecture",
    "Clock": "algorithms.interface:Clock",
    "Model": "tasks.policies.model:Model",
    "Network": "nets.network:Network",
    "Policy": "nets.policy:Policy",
    "RolloutCollector": "algorithms.rollouts:RolloutCollector",
    "Run": "run_result:Run",
    "Spaces": "spaces:Spaces",
    "TrainState": "nets.train_state:TrainState",
    "Transition": "envs.interface:Transition",
    "World": "envs.world:World",
    "WorldEnv": "envs.as_gymnasium:WorldEnv",
    "convolve": "nets.ops:convolve",
    "discounted_returns": "algorithms.returns:discounted_returns",
    "max_pool": "nets.ops:max_pool",
    "mean_pool": "nets.ops:mean_pool",
    "merge_time_and_copies": "algorithms.minibatches:merge_time_and_copies",
    "setting": "settings:setting",
    "advantages": "algorithms.returns:gae",
}
"""Where each public name is imported from when it is first used. The verbs are in `api`."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'optomotor' has no attribute '{name}'")
    return pkgutil.resolve_name("optomotor." + _HOMES.get(name, f"api:{name}"))


def __dir__() -> Sequence[str]:
    return [*__all__, "__version__"]


register_with_gymnasium()
