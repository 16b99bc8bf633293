"""faster-rcnn on generated images of 4,000 by 3,000 pixels, with objects of about 15: small_objects.py [MINUTES]"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import ours
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 4000, 3000
IMAGES, OBJECTS, DISTRACTORS = 60, 40, 150
CLASSES = ("disc", "square", "triangle")


def draw_image(rng: np.random.Generator) -> tuple[Image.Image, list[str]]:
    """Shapes of any colour, among strokes of the same size, on blotchy ground."""
    ground = Image.fromarray(rng.integers(40, 140, (30, 40, 3), np.uint8)).resize((WIDTH, HEIGHT), Image.BICUBIC)
    image = Image.fromarray(np.asarray(ground) + rng.integers(24, size=(HEIGHT, WIDTH, 1), dtype=np.uint8))
    pen, rows = ImageDraw.Draw(image), []
    for number in range(DISTRACTORS + OBJECTS):
        side = int(rng.integers(12, 19))
        x, y = rng.integers([WIDTH - side, HEIGHT - side]).tolist()
        right, bottom = x + side - 1, y + side - 1
        colour = tuple(rng.permutation([rng.integers(200, 256), *rng.integers(256, size=2)]).tolist())
        if number < DISTRACTORS:
            pen.line([x, y, right, bottom], colour, 3)
            continue
        label = int(rng.integers(len(CLASSES)))
        if CLASSES[label] == "triangle":
            pen.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], colour)
        else:
            (pen.ellipse if CLASSES[label] == "disc" else pen.rectangle)([x, y, right, bottom], colour)
        rows.append(f"{label} {(x + side / 2) / WIDTH} {(y + side / 2) / HEIGHT} {side / WIDTH} {side / HEIGHT}\n")
    return image, rows


def write_set(folder: Path) -> None:
    (folder / "classes.txt").write_text("\n".join(CLASSES))
    for number in range(IMAGES):
        image, rows = draw_image(np.random.default_rng(number))
        image.save(folder / f"{number}.jpg", quality=90)
        (folder / f"{number}.txt").write_text("".join(rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_set(Path(scratch))
        run = ours(scratch, "--minutes", *(sys.argv[1:] or ["5"]), cold=True)
    print(f"mAP50 {run['score']:.3f} on {run['images']} images | wall {run['wall']:.0f} s | {run['megabytes']:.0f} MB")
