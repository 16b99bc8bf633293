"""Pytrees as named arrays, which is how every file of weights or state holds them."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


def named(tree: Any) -> dict[str, np.ndarray]:
    """Each leaf under its path, such as `network.hidden.0.weight`."""
    return {_name(path): np.asarray(_plain(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}


def filled(template: T, arrays: Mapping[str, np.ndarray]) -> T:
    """`template` with each leaf replaced by the array of its name. A misfit is a ValueError."""

    def take(path: Any, leaf: Any) -> Any:
        name, like = _name(path), _plain(leaf)
        if name not in arrays:
            raise ValueError(f"it lacks '{name}'")
        if arrays[name].shape != np.shape(like):
            raise ValueError(f"'{name}' has shape {arrays[name].shape}, not {np.shape(like)}")
        return arrays[name] if like is leaf else jax.random.wrap_key_data(arrays[name])

    return jax.tree.map_with_path(take, template)


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays whose names start with `prefix` and a dot, without that."""
    return {name.removeprefix(f"{prefix}."): x for name, x in arrays.items() if name.startswith(f"{prefix}.")}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _plain(leaf: Any) -> Any:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf
