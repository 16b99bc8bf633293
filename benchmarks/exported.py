"""How soon an exported policy answers, in a fresh environment that has onnxruntime and NumPy alone."""

import subprocess
import sys
import tempfile
from importlib.metadata import version

from harness import ours, verb

ROBOT = """
import importlib.util, sys, timeit, numpy, onnxruntime
assert not importlib.util.find_spec("jax") and not importlib.util.find_spec("optomotor")
session, feed = onnxruntime.InferenceSession(sys.argv[1]), {"observation": numpy.ones((1, 4), "float32")}
print(f"{1e6 * numpy.median(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=20_000)):.1f} µs")
"""

with tempfile.TemporaryDirectory() as folder:
    file = verb("export", ours("CartPole-v1", "--target=475", out=f"{folder}/run")["run"])["onnx"]
    subprocess.run([sys.executable, "-m", "venv", f"{folder}/robot"], check=True)
    subprocess.run([f"{folder}/robot/bin/pip", "install", "-q", f"onnxruntime=={version('onnxruntime')}"], check=True)
    subprocess.run([f"{folder}/robot/bin/python", "-I", "-c", ROBOT, file], check=True)
