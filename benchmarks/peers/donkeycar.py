"""DonkeyCar's default pilot, `linear`, in PyTorch, cloned from the human's steering and throttle.

The layers and the settings are DonkeyCar's defaults: Adam at 0.001, minibatches of 128, a fifth for validation, and up
to 100 epochs, which stop after 5 without a gain of 0.0005. It saves the best epoch as ONNX. The clock runs from process
start to the end of training, and the frames come already decoded.
"""

import time

START = time.perf_counter() - time.process_time()

import copy  # noqa: E402
import json  # noqa: E402
import sys  # noqa: E402

import numpy as np  # noqa: E402
import torch  # noqa: E402
from torch import nn  # noqa: E402


class Pilot(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for shape in ((3, 24, 5, 2), (24, 32, 5, 2), (32, 64, 5, 2), (64, 64, 3, 1), (64, 64, 3, 1)):
            layers += [nn.Conv2d(*shape), nn.ReLU(), nn.Dropout(0.2)]
        layers.append(nn.Flatten())
        for shape in ((64 * 8 * 13, 100), (100, 50)):
            layers += [nn.Linear(*shape), nn.ReLU(), nn.Dropout(0.2)]
        self.layers = nn.Sequential(*layers, nn.Linear(50, 2)).to(memory_format=torch.channels_last)
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):  # This is how Keras starts them.
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.layers(image.permute(0, 3, 1, 2) / 255)


def main(examples: str, out: str, seed: int) -> None:
    torch.manual_seed(seed)
    frames, controls = (torch.from_numpy(np.load(examples)[name]) for name in ("frames", "controls"))
    validation, training = torch.randperm(len(frames)).tensor_split([len(frames) // 5])
    pilot = Pilot()
    optimiser = torch.optim.Adam(pilot.parameters(), 1e-3, fused=True)

    def loss(rows: torch.Tensor) -> torch.Tensor:
        return (pilot(frames[rows]) - controls[rows]).square().mean(0).sum()

    best, least, to_beat, waited = pilot, np.inf, np.inf, 0
    for _ in range(100):
        pilot.train()
        for rows in training[torch.randperm(len(training))].split(128):
            optimiser.zero_grad()
            loss(rows).backward()
            optimiser.step()
        pilot.eval()
        with torch.no_grad():
            error = sum(float(loss(rows)) * len(rows) for rows in validation.split(128)) / len(validation)
        if error < least:
            best, least = copy.deepcopy(pilot), error
        to_beat, waited = (error, 0) if error < to_beat - 0.0005 else (to_beat, waited + 1)
        if waited == 5:
            break
    seconds = time.perf_counter() - START
    torch.onnx.export(best, (frames[:1],), out, input_names=["image"], output_names=["controls"], verbose=False)
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
