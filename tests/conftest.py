import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import optomotor

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

ENVS = Path(__file__).with_name("envs.py")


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
