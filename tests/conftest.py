import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from hypothesis import settings
from PIL import ExifTags, Image

import optomotor
from optomotor.training.folder import read_arrays
from optomotor.training.loop import Loop

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

pillow_heif.register_heif_opener()

# A shell's background job ignores SIGINT, and so would the commands that tests start and then interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

ENVS = Path(__file__).with_name("envs.py")
BACKBONES = Path(__file__).with_name("backbones")
DINO, MOBILENET = (str(BACKBONES / name) for name in ("vit_small_patch14_reg4_dinov2", "mobilenetv4_conv_small"))


@pytest.fixture(scope="session", autouse=True)
def shared_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPTOMOTOR_CACHE", str(tmp_path_factory.getbasetemp().parent / "compiled"))
        yield


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(task, algo=None, **arguments):
    """`optomotor.train` without the video, which most tests have no use for."""
    return optomotor.train(task, algo, **{"quiet": True, "video": False, "episodes": 20, **arguments})


def played(model, env, episodes=10):
    total = 0.0
    for seed in range(episodes):
        (observation, info), over = env.reset(seed=seed), False
        model.reset()
        while not over:
            action = model.predict(observation, mask=info.get("action_mask"))
            observation, reward, terminated, truncated, info = env.step(action)
            total, over = total + reward, terminated or truncated
    return total / episodes


def command(*words):
    return [sys.executable, "-m", "optomotor", *map(str, words)]


def shell(*words):
    return subprocess.run(command(*words), capture_output=True, text=True, timeout=300, check=False)


def shell_json(*words):
    done = shell(*words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def pole(tmp_path_factory, shared_compile_cache):
    """A finished run with a video. Copy it before changing it."""
    return optomotor.train("CartPole-v1", target=475, out=tmp_path_factory.mktemp("runs") / "pole", quiet=True)


def noise(seed, side=16):
    return np.random.default_rng(seed).integers(256, size=(side, side, 3), dtype=np.uint8)


def save(name, pixels):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name)


def photo(name, scene):
    """As a phone held upright saves it: sideways, with a note of the turn."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rot90(scene)).save(name, exif=exif.tobytes(), quality=95)


def stripes(count, side=12, seed=0):
    """Noisy grey images in two classes: lines across, and lines down."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    lines = rng.integers(200, size=(count, side, 1)).repeat(side, 2)
    images = np.where(labels[:, None, None], lines.swapaxes(1, 2), lines) + rng.integers(50, size=lines.shape)
    return images.astype(np.uint8), np.array(["across", "down"])[labels]


def see(task, algo=None, **arguments):
    return optomotor.train(task, algo, quiet=True, **arguments)


def same_weights(first, second):
    a, b = (read_arrays(Path(run, "model.safetensors"))[0] for run in (first, second))
    return a.keys() == b.keys() and all((a[name] == b[name]).all() for name in a)


@contextlib.contextmanager
def stopping_at(step):
    """Ctrl-C arrives during the chunk in which a run passes `step`."""
    advance = Loop._advance

    def interrupted(loop, *arguments):
        row = advance(loop, *arguments)
        if loop.job.steps >= step:
            signal.raise_signal(signal.SIGINT)
        return row

    with pytest.MonkeyPatch.context() as patch, pytest.raises(optomotor.Interrupted, match="optomotor resume"):
        patch.setattr(Loop, "_advance", interrupted)
        yield


@pytest.fixture
def resnet_file():
    return BACKBONES / "resnet18/model.safetensors"
