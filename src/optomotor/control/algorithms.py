"""The algorithms by name. Each is imported when it is asked for."""

import pkgutil
from typing import Any

from optomotor.errors import BadInput, suggest
from optomotor.spaces import Spaces

DEFAULT = "ppo"
ALGORITHMS = {
    "ppo": "optomotor.control.ppo:PPO",
    "reinforce": "optomotor.control.reinforce:Reinforce",
    "q-table": "optomotor.control.q_table:QTable",
    "dqn": "optomotor.control.dqn:DQN",
    "pqn": "optomotor.control.pqn:PQN",
    "sac": "optomotor.control.sac:SAC",
    "es": "optomotor.control.evolution:Evolution",
}


def known_algorithm(name: str) -> str:
    if name.lower() not in ALGORITHMS:
        raise BadInput(
            f"There is no algorithm '{name}'.{suggest(name, ALGORITHMS)} Choose from: {', '.join(ALGORITHMS)}."
        )
    return name.lower()


def learner_class(name: str) -> Any:
    return pkgutil.resolve_name(ALGORITHMS[known_algorithm(name)])


def require_fit(name: str, task: str, spaces: Spaces) -> None:
    if objection := learner_class(name).objection(spaces):
        fitting = [other for other in ALGORITHMS if not learner_class(other).objection(spaces)]
        raise BadInput(f"{name} cannot learn {task}: {objection}. These can: {', '.join(fitting)}.")
