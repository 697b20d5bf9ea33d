"""Keys for the caches of compiled programs, which go by value."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from ..._tracing.fingerprint import Same
from ..._tracing.jit import key_of, split_arrays


def key_by_value(tree: Any) -> Hashable:
    """For constants of a program: its arrays count by their values. The key keeps what it names alive."""
    watched: list[Any] = []
    arrays, skeleton = split_arrays(tree)
    key = key_of(skeleton, watched)
    return key, *map(Same, watched), *[(x.dtype, x.shape, np.asarray(x).tobytes()) for x in arrays]


def in_order(tree: Any) -> Any:
    """With dictionaries that keep their order when they are flattened. JAX would sort the keys of a plain one."""

    def is_dict(x: Any) -> bool:
        return type(x) in (dict, defaultdict)

    def ordered(x: Any) -> Any:
        return OrderedDict(zip(x, in_order(list(x.values())), strict=True)) if is_dict(x) else x

    return jax.tree.map(ordered, tree, is_leaf=is_dict)
