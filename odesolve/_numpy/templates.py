"""The arguments of a call as a template, whose arrays are slots and whose other parts can be hashed."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from .graph import Node


class _Slot:
    """A class keeps its identity when it is pickled."""


def template(x: Any, node_of: Callable[[Any], Node | None], nodes: list[Node]) -> Hashable:
    """`node_of` gives the node of an operand, or `None` for an option. Those are added to `nodes`."""
    cls = type(x)
    if cls is tuple or cls is list:
        return cls, *[template(part, node_of, nodes) for part in x]
    if cls is slice:
        return cls, *[template(part, node_of, nodes) for part in (x.start, x.stop, x.step)]
    if cls is dict:
        return cls, *[template(pair, node_of, nodes) for pair in x.items()]
    if (node := node_of(x)) is not None:
        nodes.append(node)
        return _Slot
    if cls is range:
        return range, x.start, x.stop, x.step
    return (bool, x) if cls is bool else x  # As an index, `True` is not 1.


def _filled(x: Any, values: Iterator[Any]) -> Any:
    if type(x) is not tuple:
        return next(values) if x is _Slot else x
    cls, parts = x[0], [_filled(part, values) for part in x[1:]]
    return cls(*parts) if cls in (slice, bool) else np.arange(*parts) if cls is range else cls(parts)


def filled(x: Any, values: Any) -> Any:
    return _filled(x, iter(values))
