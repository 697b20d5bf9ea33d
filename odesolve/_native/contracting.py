"""Products in a graph. Each takes over the transposes and sums that follow it, and is written in one of two ways."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .arrays import Array, Stored, computed, reads
from .graph import Block, Node, Unsupported, Var
from .indexing import is_spare
from .moving import Site, elementwise
from .products import multiply
from .reducing import contract
from .strided import LANE, Label, strided
from .tiles import constants

Labels = tuple[tuple[int, ...], ...]
"""For each factor, the axes of the result that its own are. Further numbers stand for axes that are summed."""

# A smaller product is written out in place, where its factors may be in registers or known.
LEAST_ROUTINE = 512


def _sizes(shape: Sequence[int], factors: Sequence[Any], labels: Labels) -> dict[Label, int]:
    pairs = (pair for x, own in zip(factors, labels, strict=False) for pair in zip(own, x.shape, strict=True))
    return dict(sorted({*enumerate(shape), *pairs}))


def _is_large(node: Node) -> bool:
    (out,), labels = node.outputs, node.params["labels"]
    return out.dtype.kind == "f" and math.prod(_sizes(out.shape, node.inputs, labels).values()) >= LEAST_ROUTINE


def _absorbed(node: Node, source: Node, x: Var) -> tuple[Sequence[Var], dict[str, Any]] | None:
    """The inputs and parameters of one product that does the work of `node` and of the `source` of its input `x`."""
    params, axes = source.params, tuple(range(len(x.shape)))
    if node.name == "odesolve_sum_lanes" and source.name == "mul":
        return source.inputs, {"labels": tuple(axes[: len(y.shape)] for y in source.inputs), "sums_lanes": True}
    if source.name != "dot" or len(source.inputs) > 2:
        return None
    if node.name == "odesolve_sum_lanes":
        return source.inputs, params | {"sums_lanes": True}
    if node.name == "transpose":
        places = {old: new for new, old in enumerate(node.params["order"])}
        return source.inputs, params | {"labels": tuple(tuple(places.get(i, i) for i in y) for y in params["labels"])}
    others = [y for y in node.inputs if y is not x and y.shape == x.shape]
    return (
        ([*source.inputs, *others], params)
        if node.name in ("add", "add_any") and others and _is_large(source)
        else None
    )


def absorb(block: Block) -> None:
    """The graph must have been pruned, which counts the uses."""
    sources: dict[Var, Node] = {}
    gone = set[Node]()
    for node in block.nodes:
        for inner in node.blocks:
            absorb(inner)
        for x in node.inputs[::-1]:
            if x.uses == 1 and x in sources and (found := _absorbed(node, sources[x], x)):
                node.name, (node.inputs, node.params) = "dot", found
                gone.add(sources[x])
                break
        if node.name in ("dot", "mul"):
            sources[node.outputs[0]] = node
    block.nodes = [node for node in block.nodes if node not in gone]


def _dot(site: Site, a: Array, b: Array, *addend: Array, labels: Labels, sums_lanes: bool = False) -> Array:
    code, out, sizes = site.code, site.out, _sizes(site.out.shape, (a, b), labels)
    is_routine = (
        out.dtype.kind == "f" and not out.is_sparse and math.prod(sizes.values()) * min(code.lanes, 4) >= LEAST_ROUTINE
    )
    if sums_lanes or is_routine:
        adds = any(is_spare(code, x, out.is_varying, site.busy() | reads(a, b)) and code.mask is None for x in addend)
        target = Stored(addend[0].storage, out.shape) if adds else site.empty()  # type: ignore[union-attr]
        if sums_lanes and (code.mask is not None or out.is_varying):
            raise Unsupported("it sums over a batch whose members have taken different branches")
        factors = [strided(code, *pair) for pair in zip((a, b), labels, strict=True)]
        lanes = code.lanes if sums_lanes or out.is_varying else 1
        if multiply(code, [strided(code, target, range(len(out.shape))), *factors], sizes | {LANE: lanes}, adds):
            return target if adds or not addend else elementwise("add", site, target, *addend)
    a, b = (
        x if math.prod(x.shape) >= math.prod(y.shape) * out.size else computed(code, x) for x, y in ((a, b), (b, a))
    )
    product = contract(site, "add", tuple(sizes.values())[len(out.shape) :] or (1,), (a, b), labels)
    return elementwise("add", site, product, *addend) if addend else product


def _sum_lanes(site: Site, x: Array, **_: Any) -> Array:
    one = constants(site.code, np.ones((), site.out.dtype))
    return _dot(site, x, one, labels=(tuple(range(len(x.shape))), ()), sums_lanes=True)


CONTRACTING: dict[str, Callable[..., Array]] = {"dot": _dot, "odesolve_sum_lanes": _sum_lanes}
