import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import optomotor
from optomotor import BadInput
from optomotor.algorithms.augment import augment_images
from optomotor.nets.layer_spec import parse_layers
from optomotor.nets.layers import hash_uniform
from optomotor.nets.ops import add_bias, batch_norm
from optomotor.nets.optimisers import create_train_state
from optomotor.nets.sequential import Sequential
from optomotor.nets.train_state import TrainState


def grid(text):
    return np.array([list(map(float, row)) for row in text.split(" / ")], np.float32)[..., None]


def windows(x, size, stride, pad, blank=0.0):
    padded = np.pad(x, ((pad, pad), (pad, pad), (0, 0)), constant_values=blank)
    return sliding_window_view(padded, (size, size), (0, 1))[::stride, ::stride]


def test_the_worked_convolution():
    image = grid("100001 / 010010 / 001100 / 100010 / 010010 / 001010")
    diagonal = (2 * np.eye(3, dtype=np.float32) - 1)[..., None, None]
    assert optomotor.convolve(image, diagonal, stride=2)[0, :, 0].tolist() == [3, -3]


def test_the_worked_pooling():
    image = grid("550001 / 030718 / 011250 / 105010 / 049050 / 301010")
    assert optomotor.max_pool(image, 3)[..., 0].tolist() == [[5, 8], [9, 5]]
    np.testing.assert_allclose(9 * optomotor.mean_pool(image, 3)[..., 0], [[15, 24], [23, 7]], rtol=1e-6)


@given(st.integers(1, 5), st.integers(1, 3), st.integers(0, 2), st.sampled_from([2, 6]))
def test_windows_of_any_size_stride_and_padding_follow_their_definition(size, stride, pad, channels):
    rng = np.random.default_rng(0)
    x, filters = rng.normal(size=(9, 8, channels)).astype("f"), rng.normal(size=(size, size, channels, 3)).astype("f")
    layers = lambda: [optomotor.convolve(x, filters, stride, pad), *(f(x, size, stride, pad) for f in pools)]  # noqa: E731
    pools = optomotor.max_pool, optomotor.mean_pool
    convolved, largest, mean = jax.jit(layers)()
    np.testing.assert_allclose(
        convolved, np.einsum("yxcij,ijco->yxo", windows(x, size, stride, pad), filters), atol=1e-4
    )
    np.testing.assert_allclose(largest, windows(x, size, stride, pad, -np.inf).max((3, 4)))
    np.testing.assert_allclose(mean, windows(x, size, stride, pad).mean((3, 4)), atol=1e-5)


def test_the_quick_forms_have_the_gradients_of_the_plain_ones():
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype("f") for shape in ((5, 8, 8, 1), (3, 3, 1, 4), (4,), (4,), (4,))]

    def quick(x, filters, shift, gain, bias):
        pooled = optomotor.max_pool(jax.numpy.tanh(add_bias(optomotor.convolve(x, filters, 1, 1), shift)), 2)
        return batch_norm(pooled, gain, bias)[0]

    def plain(x, filters, shift, gain, bias):
        y = jax.lax.conv_general_dilated(x, filters, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        pooled = jax.numpy.tanh(y + shift).reshape(5, 4, 2, 4, 2, 4).max((2, 4))
        return gain * jax.nn.standardize(pooled, (0, 1, 2)) + bias

    slopes = [jax.jit(jax.grad(lambda a, f=f: jax.numpy.sin(f(*a)).sum()))(inputs) for f in (quick, plain)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3, rtol=2e-3), *slopes)


def test_a_layer_list_gives_the_shapes_that_it_says():
    text = "Conv(8, size=5, stride=2, padding=0), max(2), norm, residual(4), mean(3, 1), mean() dense(7, tanh), dropout"
    stack = Sequential.scaling((28, 32, 1)).extend(parse_layers(text, "silu"), np.random.default_rng(0))
    assert stack.shapes[2:] == [(12, 14, 8), (6, 7, 8), (6, 7, 8), (6, 7, 4), (4, 5, 4), (4,), (7,), (7,)]
    assert [x.shape[1:] for x in jax.eval_shape(stack.outputs, np.zeros((2, 28, 32, 1)))] == stack.shapes
    assert [layer.activation for layer in stack.layers[1:4]] == ["linear", "linear", "silu"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("convv(8)", "Did you mean 'conv'"),
        ("conv", "how many units"),
        ("conv(8, strid=2)", "Did you mean 'stride'"),
        ("conv(0)", "from 1 to"),
        ("conv(8", "cannot be read"),
        ("dense(8), conv(8)", "needs an image"),
        ("max(4), max(4)", "does not fit the 2×2"),
        ("norm," * 65, "up to 64"),
    ],
)
def test_a_wrong_layer_list_names_its_fault(text, words):
    with pytest.raises(BadInput, match=words):
        Sequential.scaling((8, 8, 1)).extend(parse_layers(text, "relu"), np.random.default_rng(0))


def test_muon_steps_alike_in_strong_and_weak_directions():
    slope = np.random.default_rng(0).normal(size=(60, 20)).astype("f") * np.geomspace(1, 0.05, 20, dtype="f")
    state = create_train_state(np.zeros_like(slope), "muon")
    moved = jax.jit(TrainState.apply_gradients)(state, slope, 1.0).params
    assert np.linalg.cond(slope) > 15 > 2 > np.linalg.cond(moved)
    assert (moved * slope).sum() < 0


def test_hashed_noise_is_uniform_and_differs_by_seed_and_salt():
    draws = np.array([hash_uniform(np.uint32(seed), (20_000,), salt) for seed, salt in ((7, 0), (7, 1), (10**9, 0))])
    assert np.abs(np.sort(draws) - np.linspace(0, 1, 20_000)).max() < 0.015
    assert np.abs(np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(4)).max() < 0.03


def test_augmentation_says_which_images_it_mirrored():
    ramps = np.tile(np.arange(0, 240, 12, dtype=np.uint8)[:, None], (64, 20, 1, 1))
    images, mirrored = augment_images(ramps, 1.0, np.random.default_rng(0))
    assert 16 < mirrored.sum() < 48
    assert (mirrored == (images[:, :, :10].mean((1, 2, 3)) > images[:, :, 10:].mean((1, 2, 3)))).all()
