"""An ONNX file answers as `predict` does, in a process that can import neither JAX nor Optomotor."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import onnx
import pytest
from conftest import DINO, MOBILENET, see, shell, stripes, train
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import optomotor
from optomotor.algorithms.faster_rcnn.boxes import cluster_nms, nms
from optomotor.data.shapes import BUILT_IN
from optomotor.exports import writing
from optomotor.nets.runtime import import_onnxruntime
from optomotor.tasks.control import export as control_export

onnxruntime = import_onnxruntime()
COMPILED_NMS = [jax.jit(function, static_argnums=(2, 3)) for function in (nms, cluster_nms)]
ROBOT = """
import sys
sys.modules.update(jax=None, optomotor=None)
import numpy, onnxruntime
numpy.savez("answers.npz", *onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load("inputs.npz"))))
"""


def on_a_robot(run, deterministic=None, **inputs):
    np.savez("inputs.npz", **inputs)
    subprocess.run([sys.executable, "-c", ROBOT, optomotor.export(run, deterministic=deterministic)], check=True)
    return list(np.load("answers.npz").values())


def metadata(run):
    return onnxruntime.InferenceSession(run.path / "model.onnx").get_modelmeta().custom_metadata_map


class Nested(gym.Env):
    observation_space = gym.spaces.Dict(
        {"arm": gym.spaces.Tuple([gym.spaces.Box(900, 1100, (2,)), gym.spaces.Discrete(3, start=5)])}
    )

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        seen = self.observation_space.sample()
        return seen, float(np.sum(action) * (seen["arm"][1] - 6)), False, True, {}


@pytest.mark.parametrize(
    ("algo", "actions"),
    [
        ("ppo", gym.spaces.Discrete(3, start=-1)),
        ("ppo", gym.spaces.MultiDiscrete([2, 5])),
        ("sac", gym.spaces.Box(np.float32([0, -7]), np.float32([1, 3]))),
        ("dqn", gym.spaces.Discrete(4)),
    ],
)
def test_a_policy_takes_each_raw_leaf_and_gives_the_environments_action(algo, actions):
    run = train(lambda: Nested(actions), algo, steps=300, processes=1)
    seen = [Nested.observation_space.sample() for _ in range(50)]
    leaves = {f"observation.arm.{i}": np.array([each["arm"][i] for each in seen]) for i in (0, 1)}
    (ours,) = on_a_robot(run, deterministic=True, **leaves)
    assert ours == pytest.approx(np.array([run.model.predict(each, deterministic=True) for each in seen]), abs=1e-4)
    assert all(map(actions.contains, ours))
    if algo != "dqn":
        (sampled,) = on_a_robot(run, deterministic=False, **leaves)
        assert all(map(actions.contains, sampled)) and (sampled != ours).any()


def test_a_table_obeys_a_mask_and_needs_none():
    run, states = (
        train(next(name for name in gym.registry if name.startswith("Taxi")), "q-table", steps=9000),
        np.arange(500),
    )
    assert on_a_robot(run, observation=states)[0].tolist() == [run.model.predict(state) for state in states]
    assert (on_a_robot(run, observation=states, action_mask=np.eye(6, dtype=bool)[states % 6])[0] == states % 6).all()


def test_a_policy_on_pixels_takes_its_stack_of_frames():
    run = train("breakout", "pqn", steps=1000, episodes=1, max_steps=20)
    stacks = np.random.default_rng(0).integers(256, size=(8, *run.model.spaces.leaves[0].shape), dtype=np.uint8)
    assert on_a_robot(run, observation=stacks)[0].tolist() == [run.model.predict(stack) for stack in stacks]


def test_a_classifier_and_an_encoder_take_images_of_any_size():
    images, labels = stripes(200)
    large = np.stack([Image.fromarray(image).resize((31, 19)) for image in images[:8]])[..., None]
    classifier, coder = see((images, labels), steps=20), see(images, steps=5)
    chances, best = on_a_robot(classifier, image=large)
    assert chances == pytest.approx(classifier.model.probabilities(large), abs=2e-3)
    assert [json.loads(metadata(classifier)["classes"])[place] for place in best] == classifier.model.predict(large)
    assert on_a_robot(coder, image=images[:8, ..., None])[0] == pytest.approx(coder.model.predict(images[:8]), abs=1e-4)


def test_a_detector_suppresses_and_gives_boxes_in_the_images_own_pixels(capfd):
    run = see("shapes-boxes", steps=80, context=DINO, context_size=56)
    images = np.stack([Image.fromarray(each).resize((150, 110)) for each in BUILT_IN["shapes-boxes"]().pictures[:2]])
    for found, boxes, scores, labels in zip(run.model.predict(images), *on_a_robot(run, image=images), strict=True):
        assert np.count_nonzero(scores[: len(found)]) == len(found) >= np.count_nonzero(scores) - 1
        assert not boxes[scores == 0].any()
        assert boxes[:3] == pytest.approx(np.array([each["box"] for each in found[:3]]), abs=0.3)
        assert scores[:3] == pytest.approx([each["score"] for each in found[:3]], abs=3e-3)
        assert [run.model.classes[label] for label in labels[:3]] == [each["label"] for each in found[:3]]
    assert set(json.loads(metadata(run)["outputs"])) == {"boxes", "scores", "labels"}
    assert json.loads(metadata(run)["thresholds"]) == run.thresholds
    load_strictly(run.path / "model.onnx", capfd)

    printed = shell("export", run.path, "--portable", "--int8", "--min-score", 0.01).stdout
    assert set(json.loads(metadata(run)["thresholds"]).values()) == {0.01}
    assert all(words in printed for words in ("before", "after", "OpenCV's DNN cannot"))
    assert not load_strictly(run.path / "model.onnx", capfd)[1] & {"Loop", "Scan", "If", "Shape"}


def load_strictly(path, capfd):
    """Open a file that must be valid, old enough for onnxruntime 1.14, and load without a warning."""
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert (model.ir_version, [(each.domain, each.version) for each in model.opset_import]) == (8, [("", 18)])
    capfd.readouterr()
    session = onnxruntime.InferenceSession(path)
    assert not capfd.readouterr().err
    return session, {node.op_type for node in model.graph.node}


@given(st.integers(3, 70), st.integers(3, 70), st.booleans())
def test_a_file_resizes_as_pillow_does(height, width, keep_shape):
    picture = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    assert max(writing._resizing_differences((20, 28, 3), keep_shape, [picture])) <= 1


@pytest.mark.parametrize(("backbone", "portable"), [(DINO, False), (DINO, True), (MOBILENET, True)])
def test_int8_shrinks_the_file_and_says_what_it_scores(backbone, portable, capfd):
    task = stripes(300, side=32)
    run = see(task, pretrained=backbone, size=32)
    whole = optomotor.export(run, out="whole.onnx", portable=portable)
    with pytest.raises(optomotor.BadInput, match="Pass them again"):
        optomotor.export(run, int8=True)
    small = optomotor.export(run, task, out="small.onnx", portable=portable, int8=True)
    facts = writing.read_facts(small)
    assert facts["score_before"] == run.score
    assert facts["score_after"] == pytest.approx(run.score, abs=0.1)
    assert backbone == MOBILENET or small.stat().st_size < 0.5 * whole.stat().st_size  # That one is mostly graph.
    load_strictly(small, capfd)
    session, operators = load_strictly(whole, capfd)
    assert session.get_inputs()[0].shape == ([1, 32, 32, 3] if portable else ["batch", "height", "width", 3])
    assert ("Shape" in operators) != portable
    image = task[0][:1, ..., None].repeat(3, 3)
    assert session.run(None, {"image": image})[0] == pytest.approx(run.model.probabilities(image), abs=1e-3)


def test_a_portable_policy_takes_one_observation_and_cannot_be_quantised(pole, capfd):
    session, _ = load_strictly(optomotor.export(pole, out="pole.onnx", portable=True, deterministic=True), capfd)
    assert session.get_inputs()[0].shape == [1, 4]
    with pytest.raises(optomotor.BadInput, match="Add --deterministic"):
        optomotor.export(pole, out="pole.onnx", portable=True, deterministic=False)
    with pytest.raises(optomotor.BadInput, match="calibrated on a set of images"):
        optomotor.export(pole, out="pole.onnx", int8=True)


@given(st.integers(0, 1000), st.sampled_from([5, 60]))
def test_nms_without_a_loop_keeps_the_same_boxes(seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 30, (40, 2)).astype("f")
    boxes = np.c_[corners, corners + rng.uniform(10, 20, (40, 2)).astype("f")]
    arguments = boxes, np.linspace(1, 0.1, 40, dtype="f"), 0.4, count, rng.integers(2, size=40)
    (kept, valid), (also_kept, also_valid) = (function(*arguments) for function in COMPILED_NMS)
    assert np.array(kept)[valid].tolist() == np.array(also_kept)[also_valid].tolist()


def test_a_file_that_differs_from_predict_is_not_written(pole, monkeypatch):
    true = control_export.policy_signature

    def contrary(model):
        signature = true(model)
        return signature._replace(function=lambda x: [1 - signature.function(x)[0]])

    monkeypatch.setattr(control_export, "policy_signature", contrary)
    with pytest.raises(optomotor.RunFailed, match="differs from predict"):
        optomotor.export(pole, out="model.onnx")
    assert not Path("model.onnx").exists()
    assert shell("export", "nowhere").returncode == 2
