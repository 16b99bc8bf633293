"""torchvision's Faster R-CNN on a timm backbone, sized for a CPU, with one cycle of AdamW fitted into a time."""

import time

START = time.perf_counter() - time.process_time()

import json  # noqa: E402
import random  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402
from typing import Any  # noqa: E402

import numpy as np  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from faster_coco_eval import COCO, COCOeval_faster  # noqa: E402
from PIL import Image  # noqa: E402
from torchvision import models, ops  # noqa: E402
from torchvision.models.detection import _utils, anchor_utils  # noqa: E402

Example = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def read(described: list[Any], side: int) -> list[Example]:
    """Scale each image so that its longer side is `side`."""
    examples = []
    for file, corners, labels in described:
        image = Image.open(file)
        size = [round(each * side / max(image.size)) for each in image.size]
        image.draft(None, size)
        pixels = torch.from_numpy(np.array(image.convert("RGB").resize(size))).permute(2, 0, 1)
        examples.append(
            (pixels, torch.tensor(corners).reshape(-1, 4) * torch.tensor(size * 2), torch.tensor(labels).long() + 1)
        )
    return examples


class Backbone(torch.nn.Module):
    """Its three last stages are tuned, with batch norm frozen, as torchvision does by default."""

    out_channels = 64

    def __init__(self, name: str) -> None:
        super().__init__()
        self.body = timm.create_model(name, True, features_only=True, out_indices=(1, 2, 3, 4))
        timm.layers.freeze_batch_norm_2d(self.body)
        last_frozen = self.body.feature_info.module_name()[0].replace(".", "_")
        for child_name, child in self.body.named_children():
            child.requires_grad_(False)
            if child_name == last_frozen:
                break
        self.fpn = ops.FeaturePyramidNetwork(self.body.feature_info.channels()[1:], self.out_channels)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.fpn({str(level): maps for level, maps in enumerate(self.body(images)[1:])})


def detector(backbone: str, examples: list[Example], classes: int, side: int) -> torch.nn.Module:
    """The anchors' sizes span those of the boxes."""
    low, high = ops.box_area(torch.cat([boxes for _, boxes, _ in examples])).sqrt().quantile(torch.tensor([0.02, 0.99]))
    sizes = np.geomspace(float(low), float(high), 6).reshape(3, 2).round().tolist()
    return models.detection.FasterRCNN(
        Backbone(backbone),
        min_size=side,
        max_size=side,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(sizes, ((0.5, 1, 2),) * 3),
        rpn_pre_nms_top_n_train=500,
        rpn_pre_nms_top_n_test=500,
        rpn_post_nms_top_n_train=300,
        rpn_post_nms_top_n_test=100,
        box_roi_pool=ops.MultiScaleRoIAlign(["0", "1", "2"], 7, 2),
        box_head=models.detection.faster_rcnn.TwoMLPHead(64 * 49, 256),
        box_predictor=models.detection.faster_rcnn.FastRCNNPredictor(256, classes + 1),
        box_batch_size_per_image=128,
        box_score_thresh=0.001,
    ).to(memory_format=torch.channels_last)


def mirrored(image: torch.Tensor, boxes: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (
        image.flip(2),
        boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]) + torch.tensor([image.shape[2], 0] * 2),
        labels,
    )


def train(file: str, backbone: str, side: int, seconds: float) -> dict[str, Any]:
    torch.manual_seed(0)
    random.seed(0)
    described = json.loads(Path(file).read_text())
    examples, order = read(described["train"], side), []
    network, began, steps = detector(backbone, examples, described["classes"], side), time.perf_counter(), 0
    groups = [
        [p for n, p in network.named_parameters() if p.requires_grad and ("body" in n) == body] for body in (1, 0)
    ]
    optimiser = torch.optim.AdamW([{"params": group} for group in groups], weight_decay=0.05, fused=True)
    while (share := (time.perf_counter() - began) / (seconds - (began - START))) < 1:
        for group, peak in zip(optimiser.param_groups, (3e-4, 1.5e-3), strict=True):
            group["lr"] = peak * min(share / 0.1, (1 - share) / 0.9)
        order = order if len(order) > 1 else random.sample(examples, len(examples))
        batch = [mirrored(*each) if random.random() < 0.5 else each for each in (order.pop(), order.pop())]
        losses = network([each[0] / 255 for each in batch], [{"boxes": each[1], "labels": each[2]} for each in batch])
        optimiser.zero_grad()
        sum(losses.values()).backward()
        optimiser.step()
        steps += 1
    start, test = time.perf_counter(), read(described["test"], side)
    with torch.inference_mode():
        found = [network.eval()([image / 255])[0] for image, _, _ in test]
    rate = len(test) / (time.perf_counter() - start)
    return {
        "seconds": seconds,
        "epochs": 2 * steps / len(examples),
        **scores(test, found, described["classes"]),
        "rate": rate,
    }


def scores(test: list[Any], found: list[Any], classes: int) -> dict[str, float]:
    def coco(images: list[tuple[torch.Tensor, ...]]) -> COCO:
        rows = [
            {"image_id": i, "category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": 0, "score": score}
            for i, (boxes, labels, chances) in enumerate(images, 1)
            for box, label, score in zip(
                ops.box_convert(boxes, "xyxy", "xywh").tolist(), labels.tolist(), chances.tolist(), strict=True
            )
        ]
        shared = {
            "images": [{"id": i + 1} for i in range(len(test))],
            "categories": [{"id": i} for i in range(1, classes + 1)],
        }
        return COCO({**shared, "annotations": [{"id": i, **row} for i, row in enumerate(rows, 1)]})

    sides = (
        [(boxes, labels, labels) for _, boxes, labels in test],
        [(f["boxes"], f["labels"], f["scores"]) for f in found],
    )
    judge = COCOeval_faster(*map(coco, sides), "bbox", print_function=lambda *_: None)
    judge.run()
    return {"map50": float(judge.stats[1]), "map50_95": float(judge.stats[0])}


def compare(file: str) -> dict[str, float]:
    ours = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
    a, b, features, coder = ours["a"], ours["b"], ours["features"], _utils.BoxCoder((1.0, 1.0, 1.0, 1.0))
    theirs = {
        "iou": ops.box_iou(a, b),
        "encode": coder.encode_single(a, b),
        "decode": coder.decode_single(features.reshape(-1, 4)[: len(b)], b),
        "suppress": ops.nms(a, ours["scores"], 0.4),
        "roi_align": ops.roi_align(features.permute(2, 0, 1)[None], [a], 7, 1 / 8, 2, True).permute(0, 2, 3, 1),
    }
    return {name: float((result - ours[name]).abs().max()) for name, result in theirs.items()}


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    print(json.dumps({"train": train, "compare": compare}[arguments.pop("job")](**arguments)))
