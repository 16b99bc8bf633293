"""Scoring a network on held-out images, at the end of a run or for `eval`."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optomotor.control.scoring import standard_error
from optomotor.data import splits
from optomotor.data.collection import NO_LABEL, Collection, Split
from optomotor.data.dataset import Part, decoded
from optomotor.errors import BadInput
from optomotor.perception.autoencoder import Coder
from optomotor.perception.classifier import Classifier
from optomotor.perception.detector.network import Detector
from optomotor.perception.detector.scoring import precision
from optomotor.runs.folder import Folder, damaged_if_unreadable, read_json, write_text
from optomotor.runs.loop import Loop
from optomotor.runs.vision import exhibits
from optomotor.runs.vision.job import VisionJob
from optomotor.runs.vision.saving import Network, save_network


class Scored(NamedTuple):
    figures: dict[str, Any]
    evidence: Any
    """What the network gave for each image."""


def concluded(
    job: VisionJob, each_epoch: int, skipped: Mapping[str, str], loop: Loop, folder: Folder
) -> dict[str, Any]:
    (network, step), data = job.chosen(), job.data
    save_network(folder.model, network)
    figures, evidence = scored(network, data.test) if len(data.test) else Scored({"score": None}, None)
    shown = exhibits.of(network, data, evidence, loop.config.settings.get("noise", 0.0))
    write_text(folder.exhibits, json.dumps(shown))
    sizes = {split.name.lower(): len(part) for split, part in zip(Split, data[:3], strict=True)}
    unlabelled = {"unlabelled": len(data.train) - len(data.train.labelled)} if job.metric == "accuracy" else {}
    return {
        "epochs": round(job.steps / each_epoch, 2),
        "model_steps": step,
        "metric": job.metric,
        **figures,
        "validation": job.record.latest_score if step == job.steps else job.record.best_score,
        "stages": job.record.stages,
        "splits": sizes,
        **{name: count for name, count in (data.train.found.notes | unlabelled).items() if count},
        "skipped": _listed(skipped),
    }


def evaluated(network: Network, found: Collection, folder: Folder) -> dict[str, Any]:
    """On the run's own test images if this is its set. Else on the set's last held-out split, or all of it."""
    memory = read_json(folder.splits)
    with damaged_if_unreadable(folder.splits):
        given = splits.recalled(found, memory) if memory else None
    chosen = found.splits == found.splits.max() if given is None else given == Split.TEST
    if isinstance(network, Classifier):
        chosen &= found.labels != NO_LABEL
    if isinstance(network, Detector) and not found.boxes:
        raise BadInput("The model is a detector, and these images have no boxes.")
    if not len(ids := np.flatnonzero(chosen)):
        reason = "have no classes" if given is None else "are the run's own, and it kept none of them for a score"
        raise BadInput(f"These images {reason}. Name another set as TASK.")
    found = found if isinstance(network, Coder) else found.relabelled(network.classes, ids)
    store, skipped = decoded(found, network.frame, ids, isinstance(network, Detector))
    ids = np.setdiff1d(ids, list(skipped)).astype(int)
    figures = scored(network, Part(found, store, ids, found.labels[ids])).figures
    return {**figures, "skipped": _listed({found.names[index]: reason for index, reason in skipped.items()})}


def scored(network: Network, part: Part) -> Scored:
    match network:
        case Classifier():
            chances = network.probabilities(part)
            right, present = chances.argmax(1) == part.labels, np.unique(part.labels)
            each = {network.classes[label]: float(right[part.labels == label].mean()) for label in present}
            return Scored({**_mean_of(right), "per_class": each}, chances)
        case Coder():
            errors = network.errors(part)
            return Scored(_mean_of(errors), errors)
        case Detector():
            found = list(network.found_in(part))
            judged = precision(found, [part.boxes(row) for row in range(len(part))], len(network.classes))
            means = zip(network.classes, judged.curves[:, 0].mean(1).tolist(), strict=True)
            figures = {"score": judged.map50, "map50_95": judged.map50_95, "images": len(part)}
            return Scored({**figures, "per_class": {name: ap for name, ap in means if ap >= 0}}, (found, judged))


def _mean_of(values: np.ndarray) -> dict[str, Any]:
    values = values.astype(float)
    return {"score": float(values.mean()), "standard_error": standard_error(values), "images": len(values)}


def _listed(skipped: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"file": name, "error": reason} for name, reason in skipped.items()]
