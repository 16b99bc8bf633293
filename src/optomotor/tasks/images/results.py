"""Scoring a network on held-out images, at the end of a run or for `eval`."""

import json
from collections.abc import Mapping

import numpy as np

from optomotor.algorithms.stages import ImageNetwork
from optomotor.data import splits
from optomotor.data.dataset import Subset
from optomotor.data.fingerprints import NO_MATCH, Fingerprints
from optomotor.data.image_set import ImageSet, Split
from optomotor.data.notes import Note, make_notes
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.tasks.images import datasets
from optomotor.tasks.images.job import ImageJob
from optomotor.tasks.images.objective import AnyObjective
from optomotor.tasks.images.provenance import Pixels, read_fingerprints
from optomotor.tasks.images.saving import save_network
from optomotor.training.folder import RunFolder, damaged_if_unreadable, read_json, write_text
from optomotor.training.loop import Loop


def finish_run(
    job: ImageJob, each_epoch: int, summary: Json, skipped: Mapping[str, str], loop: Loop, folder: RunFolder
) -> Json:
    """Choose the model, save it, and score it on the test images."""
    data, objective = job.data, job.objective
    network, step = job.choose_model()
    calibrate = job.curriculum.calibrate
    network = calibrate(network) if calibrate else objective.calibrate(network, data.validation)
    save_network(folder.model, objective, network)
    scores, outputs = objective.score(network, data.test) if len(data.test) else ({"score": None}, None)
    label_check = job.curriculum.label_check
    review = objective.review_labels(network, data.train, label_check(job.state) if label_check else None)
    exhibits = objective.make_exhibits(network, data, outputs, loop.config)
    write_text(folder.exhibits, json.dumps(exhibits | {"galleries": [*review.galleries, *exhibits["galleries"]]}))
    is_fitted_outright = job.steps == job.curriculum.stages[0].steps == 1
    return {
        "epochs": 1.0 if is_fitted_outright else round(job.steps / each_epoch, 2),
        "model_steps": step,
        "metric": job.metric,
        **scores,
        "validation": job.record.latest_score if step == job.steps else job.record.best_score,
        "stages": job.record.stages,
        "splits": {"train": len(data.train), "validation": len(data.validation), "test": len(data.test)},
        **summary,
        **objective.describe_training(data, scores["score"]),
        **review.result,
        "skipped": _list_skipped(skipped),
    }


def evaluate_network(
    objective: AnyObjective, network: ImageNetwork, found: ImageSet, folder: RunFolder, own_set: bool
) -> Json:
    """Score on the run's own test images if this is its set, and else on those of another that the run has not seen."""
    pixels = Pixels(found.with_range(network.pixel_range))
    objective.scorable(found, np.arange(len(found.names)))  # A set without labels is refused before it is decoded.
    records = read_fingerprints(folder, network.frame, network.keeps_aspect, pixels)
    ids, notes = _unseen_images(pixels, records, folder, own_set)
    ids = objective.scorable(found, ids)
    store, _ = pixels.read(ids, network.frame, network.keeps_aspect, network.pixel_range)
    ids = pixels.readable(ids)
    if classes := objective.classes(network):
        found = found.relabel(classes, ids)
    test = Subset(found, store, ids, found.labels[ids])
    scores, _ = objective.score(network, test)
    skipped = _list_skipped({found.names[index]: reason for index, reason in sorted(pixels.skipped.items())})
    return {**scores, **datasets.summarise_data({"test": test}, notes), "skipped": skipped}


def _unseen_images(
    pixels: Pixels, records: list[Fingerprints], folder: RunFolder, own_set: bool
) -> tuple[np.ndarray, list[Note]]:
    found, recorded = pixels.found, read_json(folder.splits) or {}
    if not records and own_set:
        raise BadInput(f"It is not known which of these images {folder.path} kept for its score. Name another set.")
    held_out = np.flatnonzero(found.splits == found.splits.max())
    if records:
        own = records[0]
        with damaged_if_unreadable(folder.splits):
            by_name = splits.find_recorded_rows(found, recorded) if recorded else np.zeros(0, int)
            # A set with its own held-out split and other names is only looked at there.
            if own_set or len(held_out) == len(found.names) or (by_name != NO_MATCH).sum() > len(own.splits) / 2:
                test_rows = np.flatnonzero(own.splits == Split.TEST)
                ids = datasets.find_again(pixels, own, recorded, test_rows)
                used = by_name
                if not len(ids) or not np.isin(ids, by_name).all() or (by_name == NO_MATCH).any():
                    used = datasets.find_again(pixels, own, recorded, np.arange(len(own.splits)))
                if (used != NO_MATCH).mean() > 0.5:
                    return _own_test_images(found, ids, used, recorded)
    latest = pixels.latest_splits(records, held_out)
    if not (latest == Split.TEST).any():
        raise BadInput(f"{folder.path} has learnt from all of these images, so they give no score. Name another set.")
    seen = found.names_of(held_out[latest < Split.TEST])
    notes = [*found.notes, *make_notes("seen_in_training", "Images left out, as the model has seen them", seen)]
    if not records:
        notes.append(Note("unchecked", 1, "The run has no fingerprints, so no overlap with its images was sought."))
    return held_out[latest == Split.TEST], notes


def _own_test_images(
    found: ImageSet, ids: np.ndarray, used: np.ndarray, recorded: Json
) -> tuple[np.ndarray, list[Note]]:
    if not (there := ids != NO_MATCH).any():
        cause = "its test images are gone" if len(ids) else "it kept none of them for a score"
        raise BadInput(f"These images are the run's own, and {cause}. Name another set as TASK.")
    notes = datasets.added_notes(found, used, recorded.get("classes", found.classes), recorded)
    if not there.all():
        notes.append(Note("missing", int((~there).sum()), f"Test images that are gone or changed: {(~there).sum():,}."))
    return ids[there], notes


def _list_skipped(skipped: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"file": name, "error": reason} for name, reason in skipped.items()]
