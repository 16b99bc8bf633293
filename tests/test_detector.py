import dataclasses
import json
from fractions import Fraction
from pathlib import Path

import av
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import DINO, contents, photo, same_weights, save, see, shell, stopping_at
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import optomotor
from optomotor.algorithms.faster_rcnn import augment, matching, targets
from optomotor.algorithms.faster_rcnn.boxes import (
    Detections,
    decode_boxes,
    encode_boxes,
    generalised_iou,
    iou,
    nms,
    roi_align,
)
from optomotor.algorithms.faster_rcnn.mean_ap import precision_recall
from optomotor.algorithms.faster_rcnn.sizing import BoxStatistics, list_tile_scales
from optomotor.algorithms.faster_rcnn.tiling import Tiling
from optomotor.data.discovery import find_images
from optomotor.data.image_set import Boxes, BoxFlag
from optomotor.data.shapes import shapes_boxes
from optomotor.reports.video import video_writer
from optomotor.tasks.detection.model import DetectorModel

SEEDS = st.integers(0, 10_000)


def random_boxes(seed, count=20):
    rng = np.random.default_rng(seed)
    corner = rng.uniform(0, 30, (count, 2))
    return jnp.array(np.c_[corner, corner + rng.uniform(2, 30, (count, 2))], jnp.float32)


@pytest.fixture(scope="module")
def finder(tmp_path_factory):
    return see("shapes-boxes", steps=400, out=tmp_path_factory.mktemp("runs") / "finder")


def test_worked_overlaps_and_codes():
    a, b = jnp.array([[0.0, 0, 4, 2]]), jnp.array([[2.0, 1, 6, 5], [4, 0, 5, 2], [0, 0, 4, 2]])
    assert iou(a, b)[0].tolist() == pytest.approx([2 / 22, 0, 1])
    assert encode_boxes(b[:1], a)[0].tolist() == pytest.approx([0.5, 1, 0, np.log(2)])
    assert generalised_iou(jnp.tile(a, (3, 1)), b).tolist() == pytest.approx([2 / 22 - 8 / 30, 0, 1], abs=1e-5)


@given(SEEDS)
def test_decoding_undoes_encoding(seed):
    boxes, references = random_boxes(seed), random_boxes(seed + 1)
    np.testing.assert_allclose(decode_boxes(encode_boxes(boxes, references), references), boxes, atol=1e-3)


@given(SEEDS)
def test_a_box_survives_suppression_just_if_no_better_survivor_of_its_kind_overlaps_it(seed):
    boxes, rng = random_boxes(seed), np.random.default_rng(seed)
    scores, kinds = rng.random(20, np.float32), rng.integers(2, size=20)
    taken, real = map(np.asarray, jax.jit(nms, static_argnums=(2, 3))(boxes, scores, 0.3, 25, kinds))
    survives = np.isin(np.arange(20), taken[real])
    beaten = (np.asarray(iou(boxes, boxes)) > 0.3) & (kinds[:, None] == kinds) & (scores[:, None] < scores) & survives
    assert (survives == ~beaten.any(1)).all()
    assert (np.diff(scores[taken[real]]) < 0).all()


@pytest.mark.parametrize("size", [1, 2])
def test_roi_align_reads_a_ramp_at_the_centres_of_its_bins(size):
    ramps = jnp.asarray(np.moveaxis(np.indices((10, 12), np.float32)[::-1], 0, 2) * 4 + 2)  # Each cell's own x and y.
    read = roi_align(ramps, jnp.array([[5.0, 8, 25, 36]]), 4, size)[0]
    expected = [[[15, 22]]] if size == 1 else [[[10, 15], [20, 15]], [[10, 29], [20, 29]]]
    np.testing.assert_allclose(read, expected, atol=1e-4)


@given(SEEDS)
def test_a_box_and_a_feature_map_move_with_their_object(seed):
    image = np.zeros((120, 160, 3), np.uint8)
    image[50:74, 64:84] = 255
    image[50:74, 64:74, 2] = 128  # Its left half is less blue.
    boxes = Boxes(np.array([[64.0, 50, 84, 74]]), np.zeros(1, int), np.zeros(1, int))
    window = augment.choose_window(boxes, (160, 120), (128, 112), np.ones(1), np.random.default_rng(seed))
    pixels = augment.crop_pixels(image, window)
    rows, columns = np.nonzero(pixels[..., 0] > 180)
    outline = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert augment.crop_boxes(boxes, window).corners[0] == pytest.approx(outline, abs=1.6)
    blue, left = pixels[rows, columns, 2], columns < columns.mean()
    assert window.mirrored == (blue[left].mean() > blue[~left].mean())

    own_places = np.moveaxis(np.indices((12, 16), np.float32)[::-1], 0, 2) * 10 + 5  # Each cell's own x and y.
    places = augment.crop_map(own_places, (160, 120), window, (128, 112), 1)
    assert places[rows, columns].mean(0) == pytest.approx([74, 62], abs=1)


def detections(boxes, scores, labels):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Detections(boxes, np.array(scores, np.float32), np.array(labels, int), boxes, np.array(scores, np.float32))


def squares(*starts):
    return np.array([[start, 0, start + 10, 10] for start in starts], np.float32)


def test_worked_confusion():
    """The guesses: a hit, its duplicate, a wrong class, a difficult object, nothing at all, and one that is unsure."""
    truth = Boxes(squares(0, 20, 40, 60), np.array([0, 0, 1, 1]), np.array([0, 0, 0, BoxFlag.DIFFICULT]))
    found = detections(squares(0, 1, 20, 60, 90, 40), [0.9, 0.8, 0.7, 0.7, 0.6, 0.4], [0, 0, 1, 1, 1, 1])
    outcome = matching.match_detections(found, truth, np.array([0.1, 0.5]))
    assert matching.count_confusion([outcome], [truth], 2).tolist() == [[1, 1, 0], [0, 0, 1], [1, 1, 0]]


def test_each_class_gets_a_threshold_between_its_right_and_its_wrong_boxes():
    truth = Boxes(squares(0, 20), np.array([0, 1]), np.zeros(2, int))
    found = detections(squares(0, 50, 20, 70), [0.9, 0.6, 0.3, 0.1], [0, 0, 1, 1])
    sure, unsure = matching.choose_thresholds([found] * 50, [truth] * 50, 2)
    assert (sure, unsure) == pytest.approx((0.75, 0.2), abs=0.05)


@given(SEEDS)
def test_tiles_give_each_object_once_and_whole_wherever_the_seams_fall(seed):
    """A perfect detector sees only its own tile. The first object is longer than the overlap."""
    rng = np.random.default_rng(seed)
    starts = np.array([[10, 5], *([x, y] for x in range(0, 240, 30) for y in range(40, 160, 30))]) + rng.integers(
        9, size=2
    )
    objects = np.c_[starts, starts + np.array([[110, 12]] + [[15, 15]] * (len(starts) - 1))]
    image = np.zeros((rng.integers(160, 200), rng.integers(240, 300), 1), np.uint8)
    for number, (x0, y0, x1, y1) in enumerate(objects, 1):
        image[y0:y1, x0:x1] = number

    def detect_perfectly(tiles):
        for tile in tiles:
            places = [np.argwhere(tile[..., 0] == number)[:, ::-1] for number in np.unique(tile)[1:]]
            boxes = [[*each.min(0), *each.max(0) + 1] for each in places]
            yield detections(boxes, rng.uniform(0.5, 1, len(boxes)), [0] * len(boxes))

    found = Tiling(1.0, 20).detect(image, (96, 96, 1), detect_perfectly)
    assert sorted(found.boxes.tolist()) == sorted(objects.tolist())


def test_only_a_hundred_detections_count_unless_there_are_more_objects():
    for objects, expected in ((100, 0), (101, pytest.approx(101 / 201))):
        truth = Boxes(squares(*range(0, 20 * objects, 20)), np.zeros(objects, int), np.zeros(objects, int))
        guesses = np.r_[squares(*[-50] * 100), truth.corners]
        matched = precision_recall(
            [detections(guesses, np.linspace(1, 0.1, len(guesses)), [0] * len(guesses))], [truth], 1
        )
        assert (matched.map50, matched.max_detections > 100) == (expected, objects > 100)


@pytest.mark.parametrize(
    ("mark", "expected"), [(BoxFlag.PLAIN, 34 / 101), (BoxFlag.DIFFICULT, 0.5 * 51 / 101), (BoxFlag.CROWD, 51 / 101)]
)
def test_worked_average_precision(mark, expected):
    """The guesses: a corner of the marked box, then the first plain box. The second plain box is missed."""
    truth = Boxes(
        np.array([[0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 90, 90]]), np.zeros(3, int), np.array([0, 0, mark])
    )
    found = Detections(np.array([[50, 50, 60, 60], [0, 0, 10, 10]]), np.array([0.9, 0.8]), np.zeros(2, int), None, None)
    assert precision_recall([found], [truth], 2).map50 == pytest.approx(
        expected / 2 if mark == BoxFlag.PLAIN else expected
    )


def test_it_learns_to_find_shapes_in_files_and_videos_of_any_size(finder):
    assert (finder.algo, finder.metric, len(finder.per_class)) == ("faster-rcnn", "map50", 5)
    assert finder.score >= finder.map50_95 > 0.4
    assert finder.score > 0.75
    assert all(
        words in Path(finder, "report.html").read_text()
        for words in ("against recall", "Proposals", "misses", "background", "Threshold")
    )
    assert min(*finder.precision.values(), *finder.recall.values()) > 0.6
    assert finder.model.thresholds == finder.thresholds

    drawn = shapes_boxes()
    scene = np.pad(np.asarray(Image.fromarray(drawn.pictures[0]).resize((480, 480))), ((0, 40), (0, 0), (0, 0)), "edge")
    photo("in/7.jpg", scene)
    with video_writer(Path("in/film.mp4"), Fraction(10)) as add:
        for _ in range(3):
            add(scene)
    done = shell("predict", finder.run, "in", "--json", "--out", "drawn", "--coco", "results.json", "--min-score", 0.2)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line.get("frame") for line in lines] == [None, 0, 1, 2]
    for line in lines:
        overlap = iou(jnp.array(480 * drawn.boxes[0].corners), jnp.array([box["box"] for box in line["boxes"]]))
        assert overlap.max(1).min() > 0.6
    assert Image.open("drawn/7.jpg").size == (480, 520)
    with av.open("drawn/film.mp4") as video:
        assert video.streams.video[0].frames == 3
    first, best = json.loads(Path("results.json").read_text())[0], lines[0]["boxes"][0]
    assert (first["image_id"], first["category_id"]) == (7, drawn.classes.index(best["label"]) + 1)
    assert first["bbox"][0] + first["bbox"][2] == pytest.approx(best["box"][2])


def test_more_objects_than_proposals_are_all_found(finder):
    drawn = shapes_boxes()
    crowded = next(i for i, boxes in enumerate(drawn.boxes) if len(boxes.labels) == 4)
    model = DetectorModel(dataclasses.replace(finder.model.network, proposals=2))
    assert len(model.predict(drawn.pictures[crowded], min_score=0.3)) >= 4


def test_a_frozen_backbone_resumes_exactly_and_cocos_ids_come_back(resnet_file):
    drawn, rows = shapes_boxes(), []
    for i in range(24):
        save(f"set/{i}.png", drawn.pictures[i][: 96 - i % 2 * 8])
        corners = 96 * drawn.boxes[i].corners[: 4 * (i > 0)].astype(float)  # The first image has no objects.
        rows += [{"image_id": 100 + i, "category_id": 42, "bbox": [*box[:2], *box[2:] - box[:2]]} for box in corners]
    images = [{"id": 100 + i, "file_name": f"{i}.png"} for i in range(24)]
    Path("set/all.json").write_text(
        json.dumps({"images": images, "annotations": rows, "categories": [{"id": 42, "name": "x"}]})
    )
    settings = {"pretrained": resnet_file, "finetune": "last", "steps": 24, "views": 3, "width": 16, "context": DINO}
    whole = see("set", **settings)
    with stopping_at(10):
        see("set", out="parts", **settings)
    assert same_weights(whole, optomotor.resume("parts", quiet=True))
    assert optomotor.eval(whole).score == whole.score
    optomotor.predict(whole, "set/3.png", coco="results.json")
    assert {(row["image_id"], row["category_id"]) for row in json.loads(Path("results.json").read_text())} == {
        (103, 42)
    }


def test_an_anchor_is_positive_for_the_box_that_it_overlaps_most_however_many_there_are():
    anchors, corners = np.asarray(random_boxes(1, 200)), np.asarray(random_boxes(2, 40))
    truth = Boxes(corners, np.zeros(40, int), np.zeros(40, int))
    assigned = targets.assign_anchors(anchors, truth, np.random.default_rng(0))
    overlap = iou(corners, anchors)
    assert assigned.positive[overlap.max(0) > 0.5].all()
    assert assigned.positive[overlap.argmax(1)].all()
    assert not assigned.negative[overlap.max(0) > 0.35].any()
    clear = (assigned.sampled >= 0) & (overlap.max(0)[assigned.sampled] > 0.5)
    assert (assigned.boxes[clear] == corners[overlap.argmax(0)[assigned.sampled[clear]]]).all()


def test_predictions_become_labels_that_can_be_trained_on_and_are_never_overwritten(finder):
    drawn = shapes_boxes()
    for i in range(6):
        save(f"new/{i % 2}/{i // 2}.png", drawn.pictures[i][:, :90])
    lines = optomotor.predict(finder, "new", labels="new/boxes.json")
    from_coco = find_images("new/boxes.json")
    with pytest.raises(optomotor.BadInput, match="corrected"):
        optomotor.predict(finder, "new", labels="new/boxes.json")
    Path("new/boxes.json").unlink()
    assert shell("predict", finder.run, "new", "--labels", "new").returncode == 0
    for found in (from_coco, find_images("new")):
        for line, boxes in zip(lines, found.boxes, strict=True):
            assert [found.classes[label] for label in boxes.labels] == [box["label"] for box in line["boxes"]]
            assert boxes.in_pixels((90, 96)).corners == pytest.approx(
                np.array([box["box"] for box in line["boxes"]]), abs=0.02
            )

    Path("new/0/0.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    corrected = contents("new")
    assert "labels_kept" in optomotor.predict(finder, "new", labels="new")[0]
    assert contents("new") == corrected


def test_init_adds_a_class_and_keeps_what_was_learnt(finder):
    drawn = shapes_boxes()
    names = ["a blot", *drawn.classes]
    Path("more").mkdir()
    Path("more/classes.txt").write_text("\n".join(names))
    for i, (picture, boxes) in enumerate(zip(drawn.pictures, drawn.boxes, strict=True)):
        rows = [
            [label + 1, *(box[:2] + box[2:]) / 2, *box[2:] - box[:2]] for box, label in zip(*boxes[:2], strict=True)
        ]
        save(f"more/{i}.png", picture)
        Path(f"more/{i}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    save("more/blot.png", np.pad(np.full((20, 20, 3), 255, np.uint8), ((38, 38), (38, 38), (0, 0))))
    Path("more/blot.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    run = see("more", init=finder.run, steps=3, learning_rate=1e-4)
    assert run.model.classes == tuple(names)
    assert all(run.per_class[name] > before - 0.1 for name, before in finder.per_class.items())
    with pytest.raises(optomotor.BadInput, match="keeps the size"):
        see("more", init=finder.run, size=64)


def test_small_objects_in_large_images_are_found_in_tiles():
    def draw(seed, height, width):
        rng = np.random.default_rng(seed)
        image = np.asarray(
            Image.fromarray(rng.integers(120, size=(6, 6, 3), dtype=np.uint8)).resize((width, height))
        ).copy()
        starts = np.array([[x, y] for x in range(0, width - 90, 100) for y in range(0, height - 90, 100)])
        starts += rng.integers(75, size=starts.shape)
        for x, y in starts:
            image[y : y + 14, x : x + 14] = 255
        return image, np.c_[starts, starts + 14]

    for seed in range(12):
        image, boxes = draw(seed, 300, 400)
        save(f"large/{seed}.png", image)
        rows = np.c_[boxes[:, :2] + 7, boxes[:, 2:] - boxes[:, :2]] / [400, 300, 400, 300]
        Path(f"large/{seed}.txt").write_text("".join(f"0 {x} {y} {w} {h}\n" for x, y, w, h in rows))
    Path("large/classes.txt").write_text("dot")
    run = see("large", tile_scale=1, size=128, crop=64, pretrained="none", width=16, steps=150)
    assert run.score > 0.9
    assert optomotor.eval(run).score == run.score
    image, boxes = draw(99, 500, 230)
    found = np.array([box["box"] for box in run.model.predict(image)])
    assert len(found) == len(boxes)
    assert iou(boxes, found).max(1).min() > 0.5
    assert "one tile of 128×128" in shell("export", run.path).stdout


def test_tiles_are_chosen_only_where_shrinking_would_lose_the_objects():
    def scales(image_side, box_side):
        sizes, sides = np.full((1, 2), image_side), np.full((1, 2), box_side)
        return list_tile_scales(BoxStatistics(sizes, np.ones(1, int), sides, np.zeros(1, int), np.zeros(1, int)))

    assert scales(4000, 15)[0] == 1
    assert scales(4000, 35)[0] == 0.5
    assert scales(4000, 80) == scales(640, 4) == []
