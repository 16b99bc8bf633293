"""timm on the splits of Optomotor's runs: frozen features with scikit-learn, fine-tuning, and predicting.

It uses bfloat16 where the CPU has it. Each choice is made on the validation images.
"""

import time

START = time.perf_counter() - time.process_time()

import json  # noqa: E402
import sys  # noqa: E402
from collections.abc import Iterator  # noqa: E402
from pathlib import Path  # noqa: E402
from typing import Any  # noqa: E402

import numpy as np  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402

HALVED = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
SPLITS = ("train", "validation", "test")


def create(name: str, size: list[int], classes: int = 0) -> torch.nn.Module:
    sized = {"img_size": tuple(size)} if name.startswith("vit") else {}
    return timm.create_model(name, True, num_classes=classes, **sized).to(memory_format=torch.channels_last)


def decode(files: list[Path], size: list[int]) -> torch.Tensor:
    def read(file: Path) -> np.ndarray:
        with Image.open(file) as image:
            image.draft("RGB", size[::-1])
            return np.asarray(image.convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR))

    return torch.from_numpy(np.stack([read(file) for file in files])).permute(0, 3, 1, 2)


def standardise(network: torch.nn.Module, pixels: torch.Tensor) -> torch.Tensor:
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return (pixels / 255 - mean) / std


@torch.inference_mode()
def features_of(network: torch.nn.Module, pixels: torch.Tensor, halved: bool = HALVED) -> np.ndarray:
    """A transformer gives its class token and its mean patch, as Optomotor's does."""
    with torch.autocast("cpu", enabled=halved):
        hidden = network.eval().forward_features(standardise(network, pixels))
        features = network.forward_head(hidden, pre_logits=True)
        if hidden.ndim == 3:
            features = torch.cat([features, hidden[:, network.num_prefix_tokens :].mean(1)], 1)
    return features.float().numpy()


def read_splits(run: str) -> tuple[Path, list[list[str]], list[np.ndarray]]:
    recorded = json.loads(Path(run, "splits.json").read_text())
    names = [recorded[split] for split in SPLITS]
    labels = [np.array([recorded["classes"].index(name.split("/")[0]) for name in part]) for part in names]
    return Path(recorded["root"]), names, labels


def stream_features(network: torch.nn.Module, files: list[Path], size: list[int]) -> Iterator[np.ndarray]:
    for start in range(0, len(files), 32):
        yield from features_of(network, decode(files[start : start + 32], size))


def frozen(runs: list[str], name: str, size: list[int]) -> dict[str, Any]:
    """The features serve every run's splits. A head's seconds are those to its first score."""
    from sklearn import linear_model, pipeline, preprocessing, svm

    root, names, _ = read_splits(runs[0])
    every = [each for part in names for each in part]
    features = dict(zip(every, stream_features(create(name, size), [root / each for each in every], size), strict=True))
    feature_seconds = time.perf_counter() - START
    heads = {
        "logistic": [linear_model.LogisticRegression(C=c, max_iter=200) for c in (0.003, 0.03, 0.3)],
        "svm": [svm.SVC(C=c) for c in (1, 10)],
    }
    result = {}
    for head, candidates in heads.items():
        start, scores, validations = time.perf_counter(), [], []
        for run in runs:
            _, names, labels = read_splits(run)
            parts = [np.stack([features[each] for each in part]) for part in names]
            train, validation, test = zip(parts, labels, strict=True)
            fitted = [pipeline.make_pipeline(preprocessing.StandardScaler(), each).fit(*train) for each in candidates]
            checks = [model.score(*validation) for model in fitted]
            scores.append(fitted[np.argmax(checks)].score(*test))
            validations.append(max(checks))
        seconds = feature_seconds + (time.perf_counter() - start) / len(runs)
        result[head] = {"scores": scores, "validations": validations, "seconds": seconds}
    return result


def tune(run: str, name: str, size: list[int], epochs: int, learning_rate: float) -> dict[str, Any]:
    torch.manual_seed(0)
    root, names, labels = read_splits(run)
    pixels = [decode([root / each for each in part], size) for part in names]
    network = create(name, size, int(labels[0].max()) + 1)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(pixels[0])).split(32)[:-1]]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, learning_rate, len(batches), pct_start=0.2)
    for rows in batches:
        images = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, pixels[0][rows], pixels[0][rows].flip(3))
        with torch.autocast("cpu", enabled=HALVED):
            logits = network(standardise(network, images).to(memory_format=torch.channels_last))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels[0])[rows], label_smoothing=0.05).backward()
        optimiser.step()
        schedule.step()
    with torch.inference_mode(), torch.autocast("cpu", enabled=HALVED):
        guesses = [torch.cat([network.eval()(standardise(network, x)) for x in part.split(32)]) for part in pixels[1:]]
    validation, score = (float(np.mean(x.argmax(1).numpy() == y)) for x, y in zip(guesses, labels[1:], strict=True))
    return {"validation": validation, "score": score, "seconds": time.perf_counter() - START}


def predict(run: str, name: str, size: list[int]) -> dict[str, Any]:
    root, names, _ = read_splits(run)
    network, start = create(name, size), time.perf_counter()
    count = len(list(stream_features(network, [root / each for each in names[2]], size)))
    return {"rate": count / (time.perf_counter() - start)}


def compare(file: str) -> dict[str, Any]:
    ours = dict(np.load(file))
    pixels = torch.from_numpy(ours.pop("images")).permute(0, 3, 1, 2)
    theirs = {name: features_of(create(name, list(pixels.shape[2:])), pixels, halved=False) for name in ours}
    return {name: float(np.abs(theirs[name] - ours[name]).max()) for name in ours}


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    job = {"frozen": frozen, "tune": tune, "predict": predict, "compare": compare}[arguments.pop("job")]
    print(json.dumps(job(**arguments)))
