"""Pretrained backbones: their files, their two backends, and the cache of their features."""

import json
import shutil
from pathlib import Path

import envs
import jax
import numpy as np
import pytest
import safetensors.numpy
from conftest import BACKBONES, DINO, MOBILENET, see, train
from hypothesis import given
from hypothesis import strategies as st

import optomotor
from optomotor import BadInput
from optomotor.algorithms import inference
from optomotor.data.dataset import Subset
from optomotor.nets import ops, runtime
from optomotor.nets.backbones import sources
from optomotor.nets.backbones.loading import load_backbone
from optomotor.nets.layer_spec import parse_layers
from optomotor.nets.sequential import Sequential

PIXELS = np.random.default_rng(0).integers(256, size=(1, 64, 96, 3), dtype=np.uint8)
FOLDERS = sorted(path.parent for path in BACKBONES.glob("*/config.json"))


def in_onnxruntime(stack, images, int8=False):
    return runtime.OnnxRunner(stack, [-1], int8)(images)[0]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_backbone_gives_timms_features_on_both_backends(folder):
    expected, backbone = np.load(folder / "features.npy"), load_backbone(str(folder)).resize(PIXELS.shape[1:])
    assert np.abs(in_onnxruntime(backbone, PIXELS[:, ::-1]) - expected).max() > 0.005
    assert jax.jit(Sequential.__call__)(backbone, PIXELS) == pytest.approx(expected, abs=1e-4)
    assert in_onnxruntime(backbone, PIXELS) == pytest.approx(expected, abs=1e-4)


def test_a_users_layers_give_the_same_on_both_backends():
    text = "conv(6, 4, 2), norm, max(3, 2, 1), residual(8, 2), mean(3, 1, 1), conv(5, 1, activation=tanh), dense(7)"
    stack = Sequential.scaling(PIXELS.shape[1:]).extend(parse_layers(text, "silu"), np.random.default_rng(0))
    stack = jax.tree.map(lambda weight: weight + np.float32(0.001), stack)
    assert in_onnxruntime(stack, PIXELS) == pytest.approx(np.asarray(stack(PIXELS)), abs=1e-4)


def test_int8_is_close_and_does_not_depend_on_the_rest_of_the_batch():
    backbone = load_backbone(DINO).resize(PIXELS.shape[1:])
    alone = in_onnxruntime(backbone, PIXELS, int8=True)
    assert 1e-4 < np.abs(alone - in_onnxruntime(backbone, PIXELS)).max() < 0.1
    in_a_batch = in_onnxruntime(backbone, np.concatenate([PIXELS, 0 * PIXELS]), int8=True)[:1]
    assert in_a_batch == pytest.approx(alone, abs=1e-5)


@given(st.sampled_from([3, 5]), st.integers(1, 2), st.integers(4, 6))
def test_a_depthwise_convolution_is_a_full_one_with_diagonal_filters(size, stride, side):
    rng = np.random.default_rng(0)
    x, filters = rng.normal(size=(2, side, 7, 5)).astype("f"), rng.normal(size=(size, size, 1, 5)).astype("f")
    both = lambda x: [  # noqa: E731
        ops.convolve_depthwise(x, filters, stride, size // 2),
        ops.convolve(x, filters * np.eye(5, dtype="f"), stride, size // 2),
    ]
    np.testing.assert_allclose(*jax.jit(both)(x), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state, config: state.update(extra=np.zeros(3)), "1 weights that would not be used, such as extra"),
        (lambda state, config: state.pop("bn1.bias"), "no weight 'bn1.bias'"),
        (lambda state, config: state.update({"conv_stem.weight": np.zeros((8, 1, 3, 3))}), "do not fit together"),
        (lambda state, config: config.update(architecture="mobilenetv4_conv_aa_large"), "it is a mobilenetv4_conv_aa"),
    ],
)
def test_a_file_that_would_not_be_used_whole_and_rightly_is_refused(change, words):
    state = safetensors.numpy.load_file(f"{MOBILENET}/model.safetensors")
    config = json.loads(Path(MOBILENET, "config.json").read_text())
    change(state, config)
    safetensors.numpy.save_file(state, "model.safetensors")
    Path("config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match=words):
        load_backbone(".")


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_file_without_its_config_is_known_by_its_weights(folder):
    alone = load_backbone(shutil.copy(folder / "model.safetensors", "weights.safetensors"))
    assert alone.layers == load_backbone(str(folder)).layers


@pytest.mark.parametrize(
    ("source", "name", "revision"),
    [("resnet18.a1_in1k", sources.RESNET_18, "491b427b45c9"), ("some/model@v2", "some/model", "v2")],
)
def test_downloaded_weights_are_pinned(source, name, revision, monkeypatch):
    asked = []

    def download(name, file, revision):
        asked.append((name, revision[:12]))
        return Path(MOBILENET, file)

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, revision: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    load_backbone(source)
    assert asked == [(name, revision)] * 2


def test_with_no_hub_the_message_names_the_files_to_copy(monkeypatch):
    def offline(*arguments, revision):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(BadInput, match=r"model.safetensors and config.json from .*nobody/nothing.*pretrained=none"):
        load_backbone("nobody/nothing")


def test_features_are_kept_for_the_same_pixels_and_weights_only(monkeypatch, tmp_path):
    monkeypatch.setenv("OPTOMOTOR_CACHE", str(tmp_path))
    monkeypatch.setattr(inference, "LARGE_PRODUCTS", 0)
    backbone, seen = load_backbone(DINO).resize((16, 16, 3)), []
    run = inference.Predictor.__call__
    monkeypatch.setattr(
        inference.Predictor,
        "__call__",
        lambda self, x, dtype: seen.append(len(np.unique(x, axis=0))) or run(self, x, dtype),
    )
    store = np.random.default_rng(0).integers(256, size=(10, 16, 16, 3), dtype=np.uint8)

    def compute(stack, rows):
        seen.clear()
        images = Subset(None, store, np.array(rows), np.zeros(len(rows)))
        return inference.FrozenFeatures(inference.Predictor(stack, int8=True), images, keep_on_disk=True).values, sum(
            seen
        )

    first, count = compute(backbone, range(8))
    again, new_count = compute(backbone, [9, 7, 0])
    assert (count, new_count) == (8, 1)
    assert (again[1:] == first[[7, 0]]).all()
    assert compute(backbone.with_layer(-2, {"bias": np.ones(128, "f")}), range(8))[1] == 8
    for file in tmp_path.glob("features-*"):
        file.write_bytes(b"damaged" * 1000)
    assert (compute(backbone, range(8))[0] == first).all()
    assert compute(backbone, range(8))[1] == 0


def test_onnxruntime_is_told_not_to_report_its_use(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    runtime.import_onnxruntime()
    assert runtime.os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_a_transformer_serves_under_a_detector():
    run = see("shapes-boxes", pretrained=DINO, steps=2, size=64, views=1)
    assert run.model.network.backbone.is_transformer
    assert optomotor.eval(run).score == run.score


def test_a_backbone_serves_under_a_policy():
    run = train(envs.Stripes, "ppo", pretrained=DINO, steps=4096, hidden=[64], learning_rate=2e-3)
    assert run.score > 0.7
    assert optomotor.resume(run, envs.Stripes, steps=5120, quiet=True).resumed_at == 4096
