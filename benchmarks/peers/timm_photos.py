"""timm's ResNet-18 with a DataLoader: fine-tuning, predicting, and its features beside Optomotor's."""

import time

START = time.perf_counter() - time.process_time()

import json  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402
from typing import Any  # noqa: E402

import numpy as np  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402
from torchvision import datasets, transforms  # noqa: E402

SCALE = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
HALVED = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def resnet(classes: int) -> torch.nn.Module:
    return timm.create_model("resnet18.a1_in1k", True, num_classes=classes).to(memory_format=torch.channels_last)


def loader(folder: str, size: list[int], training: bool) -> DataLoader:
    steps = [transforms.Resize(size), *[transforms.RandomHorizontalFlip()] * training, transforms.ToTensor(), SCALE]
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    return DataLoader(images, 32 if training else 16, shuffle=training, drop_last=training)


def outputs(network: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", enabled=HALVED):
        return network(images.to(memory_format=torch.channels_last))


def train(folder: str, side: int, epochs: int) -> dict[str, Any]:
    torch.manual_seed(0)
    batches = loader(f"{folder}/train", [side, side], True)
    network = resnet(len(batches.dataset.classes))
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, epochs * len(batches), pct_start=0.2)
    for _ in range(epochs):
        for images, labels in batches:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(outputs(network, images), labels, label_smoothing=0.05).backward()
            optimiser.step()
            schedule.step()
    seconds = time.perf_counter() - START
    with torch.inference_mode():
        right = [outputs(network.eval(), x).argmax(1) == y for x, y in loader(f"{folder}/test", [side, side], False)]
    return {"seconds": seconds, "score": torch.cat(right).float().mean().item()}


@torch.inference_mode()
def predict(folder: str, size: list[int]) -> dict[str, Any]:
    network, batches, start = resnet(10).eval(), loader(folder, size, False), time.perf_counter()
    count = sum(len(outputs(network, images).softmax(1)) for images, _ in batches)
    return {"rate": count / (time.perf_counter() - start)}


@torch.inference_mode()
def compare(file: str) -> dict[str, Any]:
    ours = np.load(file)
    features = resnet(0).eval()(SCALE(torch.from_numpy(ours["images"]).permute(0, 3, 1, 2) / 255))
    return {"difference": float(np.abs(features.numpy() - ours["features"]).max())}


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    print(json.dumps({"train": train, "predict": predict, "compare": compare}[arguments.pop("job")](**arguments)))
