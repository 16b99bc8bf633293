"""A small CNN in PyTorch on IDX files: two conv layers, batch norm, channels-last and one-cycle AdamW.

It uses bfloat16 where the CPU has it. The clock runs from process start to the end of training.
"""

import time

START = time.perf_counter() - time.process_time()

import gzip  # noqa: E402
import json  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402

import torch  # noqa: E402
from torch import nn  # noqa: E402


def read(folder: str, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = (
        torch.frombuffer(bytearray(gzip.decompress(Path(folder, name).read_bytes())), dtype=torch.uint8)
        for name in (f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz")
    )
    return (images[16:].reshape(-1, 1, 28, 28) / 255 - 0.29) / 0.35, labels[8:].long()


def small_cnn(width: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        ]

    top = nn.Flatten(), nn.Linear(2 * width * 49, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*block(1, width), *block(width, 2 * width), *top).to(memory_format=torch.channels_last)


def main(folder: str, epochs: float, seed: int, width: int = 16, batch_size: int = 128, device: str = "cpu") -> None:
    torch.manual_seed(seed)
    images, labels = read(folder, "train")

    network, images, labels = small_cnn(width).to(device), images.to(device), labels.to(device)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    steps = round(epochs * len(images) / batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, steps, pct_start=0.2)
    order = torch.cat([torch.randperm(len(images)) for _ in range(int(epochs) + 1)])
    halved = device == "cuda" or "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    for rows in order.split(batch_size)[:steps]:
        with torch.autocast(device, torch.bfloat16, halved):
            loss = nn.functional.cross_entropy(network(images[rows]), labels[rows], label_smoothing=0.05)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    seconds, (images, labels) = time.perf_counter() - START, read(folder, "t10k")
    with torch.inference_mode():
        guesses = torch.cat([network.eval()(batch.to(device)).argmax(1).cpu() for batch in images.split(250)])
    print(json.dumps({"seconds": seconds, "score": (guesses == labels).float().mean().item()}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
