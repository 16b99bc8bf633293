"""Boxes in the three formats, as labelling tools write them."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import noise, photo, save

from optomotor import BadInput
from optomotor.data.finding import collect

SCENES = {  # Images of 40×20.
    "a": ("train", [("cat", 0, 2, 10, 12), ("dog", 20, 5, 40, 20)]),
    "b": ("train", []),
    "c": ("val", [("dog", 4, 4, 8, 16)]),
    "d": ("test", [("cat", 10, 0, 30, 10)]),
}
PIXELS = noise(0, 40)[:20]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def voc(boxes, size=(40, 20), extra=""):
    keys = ("xmin", "ymin", "xmax", "ymax")
    corners = ["".join(f"<{key}>{value}</{key}>" for key, value in zip(keys, box[1:], strict=True)) for box in boxes]
    objects = [
        f"<object><name>{box[0]}</name>{extra}<bndbox>{c}</bndbox></object>"
        for box, c in zip(boxes, corners, strict=True)
    ]
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{''.join(objects)}</annotation>"


def coco(scenes, **extra):
    rows = [(i, box) for i, name in enumerate(scenes) for box in SCENES[name][1]]
    return {
        "images": [{"id": 5 * i, "file_name": f"C:\\old\\{name}.png", "width": -1} for i, name in enumerate(scenes)],
        "categories": [{"id": 90, "name": "cat"}, {"id": 3, "name": "dog"}, {"id": 0, "name": "pets"}],
        "annotations": [
            {"id": k, "image_id": 5 * i, "category_id": 90 if n == "cat" else 3, "bbox": [a, b, c - a, d - b], **extra}
            for k, (i, (n, a, b, c, d)) in enumerate(rows)
        ],
    }


def yolo(boxes):
    return "\r\n".join(
        f"{int(n == 'cat')} {(a + c) / 80} {(b + d) / 40} {(c - a) / 40} {(d - b) / 20}" for n, a, b, c, d in boxes
    )


def lay_out(layout):
    for name, (split, boxes) in SCENES.items():
        image, label, text = {
            "voc tree": ("JPEGImages", f"Annotations/{name}.xml", voc(boxes, (0, 0))),
            "voc beside": (split.title(), f"{split.title()}/{name}.XML", voc(boxes)),
            "coco": (f"{split}2017", f"annotations/instances_{split}2017.json", None),
            "coco beside": (split, f"{split}/_annotations.coco.json", None),
            "yolo": (f"images/{split}", f"labels/{split}/{name}.txt", yolo(boxes)),
            "yolo beside": (f"{split}/images", f"{split}/labels/{name}.txt", yolo(boxes)),
        }[layout]
        members = [each for each in SCENES if SCENES[each][0] == split]
        save(f"set/{image}/{name}.png", PIXELS)
        write(f"set/{label}", json.dumps(coco(members)) if text is None else text)
        if layout == "voc tree":
            write(f"set/ImageSets/Main/{split}.txt", "\n".join(members) + "\n\n")
            write("set/ImageSets/Main/trainval.txt", "a\nb\nc")
    if layout == "yolo":
        write(
            "set/data.yaml",
            "path: /gone\ntrain: images/train\nval: images/val\ntest: images/test\nnames: {0: dog, 1: cat}",
        )
    if layout == "yolo beside":
        write("set/data.yaml", "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnames: [dog, cat]")


def seen(found, size=(40, 20)):
    def rows(boxes):
        corners = (boxes.corners * np.tile(size, 2)).round(3).tolist()
        return [(found.classes[label], *each) for label, each in zip(boxes.labels, corners, strict=True)]

    named = zip(found.names, found.splits, found.boxes, strict=True)
    return {Path(name).stem: (("train", "val", "test")[split], rows(boxes)) for name, split, boxes in named}


@pytest.mark.parametrize("layout", ["voc tree", "voc beside", "coco", "coco beside", "yolo", "yolo beside"])
def test_every_format_gives_the_same_boxes_and_splits(layout):
    lay_out(layout)
    found = collect("set")
    assert (seen(found), found.classes) == (SCENES, ("cat", "dog"))
    assert found.class_ids == ((90, 3) if "coco" in layout else ())


def test_a_yaml_or_json_file_can_be_the_task():
    lay_out("yolo")
    assert seen(collect("set/data.yaml")) == SCENES
    write("set/annotations/all.json", json.dumps(coco("a", iscrowd=1)))
    assert collect("set/annotations/all.json").boxes[0].marks.tolist() == [2, 2]


def test_labels_that_cannot_be_used_do_not_make_the_set_unlabelled():
    save("set/a.png", PIXELS)
    write("set/a.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.raises(BadInput, match="nothing that names the classes"):
        collect("set")
    write("set/a.txt", "A caption, as image generators want them.")
    assert not collect("set").boxes
    write("set/export.json", "")
    with pytest.raises(BadInput, match=r"export\.json is not well-formed"):
        collect("set")


def test_boxes_are_clipped_and_those_of_no_area_are_dropped_and_counted():
    save("set/a.png", PIXELS)
    save("set/unlabelled.png", PIXELS)
    write("set/a.xml", voc([("cat", -1, "2,5", 40.016, 10), ("cat", 7, 7, 7, 9)], extra="<difficult>1</difficult>"))
    found = collect("set")
    assert seen(found) == {"a": ("train", [("cat", 0, 2.5, 40, 10)])}
    assert (found.notes, found.boxes[0].marks.tolist()) == ({"dropped_boxes": 1, "unlabelled": 1}, [1])


@pytest.mark.parametrize(("box", "size"), [((4, 2, 14, 8), (40, 20)), ((2, 26, 8, 36), (20, 40))])
def test_boxes_land_on_a_turned_photo_whether_or_not_the_labelling_tool_turned_it(box, size):
    photo("set/a.jpg", PIXELS)
    write("set/a.xml", voc([("cat", *box)], size))
    assert seen(collect("set"))["a"][1] == [("cat", 4, 2, 14, 8)]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.xml", voc([("cat", 1, "two", 3, 4)]), r"a.xml, ymin of object 1 must be a number, and is 'two'"),
        ("a.xml", voc([("", 1, 2, 3, 4)]), "a.xml, object 1 has no name"),
        ("a.xml", voc([("cat", 1, 2, 3, 4)])[:-5], "a.xml is not well-formed"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY e "cat">]>' + voc([("&e;", 1, 2, 3, 4)]), "a.xml declares XML entities"),
        ("a.xml", voc([("cat", 1, 2, 3, 4)] * 2001), "limit is 2,000"),
        ("a.xml", voc([]), "no boxes"),
        ("a.json", json.dumps(coco("a", bbox=[1, 2])), "a.json, bbox of annotation 0"),
        ("a.json", json.dumps(coco("a", category_id=8)), "a.json, category_id of annotation 0 is 8"),
        ("a.json", json.dumps(coco("a"))[:-3], "a.json is not well-formed"),
        ("a.txt", "0 0.5 0.5 0.1 0.1\n2 0.5 0.5 0.1 0.1", "a.txt, the class on line 2"),
        ("a.txt", "0 20 10 5 5", "a.txt, line 1 is in pixels"),
        ("a.txt", "0 0.5 0.5", "a.txt, line 1 must be"),
    ],
)
def test_a_broken_annotation_names_its_file_and_field(name, text, words):
    save("set/a.png", PIXELS)
    write(f"set/{name}", text)
    write("set/classes.txt", "cat\ndog\n")
    with pytest.raises(BadInput, match=words):
        collect("set")
