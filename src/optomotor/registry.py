"""The kinds of task and the algorithms, by name. A new one is one line here, and is imported when it is asked for."""

import functools
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from optomotor.errors import BadInput, suggest

if TYPE_CHECKING:
    from optomotor.tasks.kind import AnyKind


class AlgorithmEntry(NamedTuple):
    source: str | type
    """The class, or where to import it from."""
    kinds: tuple[str, ...]


KINDS: dict[str, "str | type[AnyKind]"] = {
    "control": "optomotor.tasks.control.kind:Control",
    "driving": "optomotor.tasks.driving.kind:Driving",
    "detection": "optomotor.tasks.detection.kind:Detection",
    "classification": "optomotor.tasks.classification.kind:Classification",
    "reconstruction": "optomotor.tasks.reconstruction.kind:Reconstruction",
}
"""In the order in which they are asked whether they recognise a task."""

FALLBACK_KIND = "control"
"""It takes a name that no kind recognises, since a package that is not yet imported may register it."""

POLICY_KINDS = ("control", "driving")
"""The kinds that a user's own `Algorithm` can learn."""

ALGORITHMS = {
    "dagger": AlgorithmEntry("optomotor.algorithms.dagger:DAgger", ("driving",)),
    "ppo": AlgorithmEntry("optomotor.algorithms.ppo:PPO", POLICY_KINDS),
    "reinforce": AlgorithmEntry("optomotor.algorithms.reinforce:Reinforce", POLICY_KINDS),
    "q-table": AlgorithmEntry("optomotor.algorithms.q_table:QTable", ("control",)),
    "dqn": AlgorithmEntry("optomotor.algorithms.dqn:DQN", ("control",)),
    "pqn": AlgorithmEntry("optomotor.algorithms.pqn:PQN", ("control",)),
    "sac": AlgorithmEntry("optomotor.algorithms.sac:SAC", ("control",)),
    "es": AlgorithmEntry("optomotor.algorithms.es:EvolutionStrategies", POLICY_KINDS),
    "imitation": AlgorithmEntry("optomotor.algorithms.imitation:Imitation", ("driving",)),
    "cnn": AlgorithmEntry("optomotor.algorithms.cnn:CNN", ("classification",)),
    "mlp": AlgorithmEntry("optomotor.algorithms.mlp:MLP", ("classification",)),
    "sdae": AlgorithmEntry("optomotor.algorithms.sdae:SDAE", ("classification",)),
    "autoencoder": AlgorithmEntry("optomotor.algorithms.autoencoder:Autoencoder", ("reconstruction",)),
    "pca": AlgorithmEntry("optomotor.algorithms.pca:PCA", ("reconstruction",)),
    "faster-rcnn": AlgorithmEntry("optomotor.algorithms.faster_rcnn.algorithm:FasterRCNN", ("detection",)),
}
"""A kind's first algorithm is its default."""

WITHOUT_LABELS = "autoencoder"
"""The algorithm that messages suggest for images whose labels cannot be used."""

PRESETS: dict[tuple[str, str], Mapping[str, object]] = {
    # Views are cheaper than updates, so each is used once. The critic knows the pose, so it can be trusted early.
    ("driving", "ppo"): {
        **{"copies": 128, "horizon": 8, "epochs": 1, "batch_size": 128, "hidden": (128,)},
        **{"learning_rate": 1e-3, "critic_learning_rate": 3e-3, "gamma": 0.88, "gae_lambda": 0.3, "max_kl": 0.1},
        **{"std": 0.5, "least_spread": 0.25, "entropy": 1.0},
    },
    # A wide camera lets the car stray further, and coming back takes longer.
    ("driving with a wide camera", "ppo"): {"gamma": 0.93},
    ("driving", "reinforce"): {
        "hidden": (128,),
        "activation": "relu",
        "std": 0.3,
        "gamma": 0.88,
        "learning_rate": 1e-3,
    },
}
"""Settings that replace an algorithm's defaults in a situation. The user's own settings replace these in turn."""


def register_kind(kind: "type[AnyKind]", algorithms: Mapping[str, type]) -> None:
    """Add a kind of task and its algorithms for this process. It is asked about a task before the built-in kinds."""
    others = {name: source for name, source in KINDS.items() if name != kind.name}
    KINDS.clear()
    KINDS.update({kind.name: kind, **others})
    ALGORITHMS.update({name: AlgorithmEntry(cls, (kind.name,)) for name, cls in algorithms.items()})


def get_kind(name: object) -> "AnyKind":
    """`name` may come from a stranger's run folder, so it is only ever looked up."""
    if not isinstance(name, str) or name not in KINDS:
        raise BadInput(f"There is no kind of task {name!r}. If a newer Optomotor or a plug-in made the run, use that.")
    return _instantiate(KINDS[name])


def algorithm_class(name: str) -> type[Any]:
    return _resolve(ALGORITHMS[name].source)


def algorithms_for(kind: str) -> list[str]:
    return [name for name, entry in ALGORITHMS.items() if kind in entry.kinds]


def require_algorithm(name: str) -> str:
    """Give the name as it is registered."""
    if name.lower() not in ALGORITHMS:
        raise BadInput(
            f"There is no algorithm '{name}'.{suggest(name, ALGORITHMS)} "
            f"Choose from: {', '.join(ALGORITHMS)}. Your own is my_file.py:Name."
        )
    return name.lower()


@functools.cache
def _instantiate(source: "str | type[AnyKind]") -> "AnyKind":
    return _resolve(source)()


def _resolve(source: str | type) -> type:
    return pkgutil.resolve_name(source) if isinstance(source, str) else source
