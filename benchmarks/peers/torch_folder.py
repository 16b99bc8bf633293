"""What a PyTorch user does with a folder of small images: train, resume, score, or name each one."""

import json
import sys

import torch
from torch import nn
from torch_cnn import small_cnn
from torchvision import datasets, transforms


def main(verb: str, folder: str, run: str, epochs: int = 0) -> float:
    steps = transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
    images = datasets.ImageFolder(f"{folder}/{'train' if epochs else 'test'}", steps)
    network = small_cnn(16)
    if verb != "train":
        network.load_state_dict(torch.load(run))
    if not epochs:
        with torch.inference_mode():
            right = [network.eval()(x).argmax(1) == y for x, y in torch.utils.data.DataLoader(images, 250)]
        return torch.cat(right).float().mean().item()
    # Decoded once, as a careful user would for images this small.
    x, y = next(iter(torch.utils.data.DataLoader(images, len(images))))
    size = min(128, len(x) // 32)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, epochs * (len(x) // size), pct_start=0.2)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(size)[: len(x) // size]:
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(x[rows]), y[rows], label_smoothing=0.05).backward()
            optimiser.step()
            schedule.step()
    torch.save(network.state_dict(), run)
    return main("eval", folder, run)


print(json.dumps({"score": main(**json.loads(sys.argv[1]))}))
