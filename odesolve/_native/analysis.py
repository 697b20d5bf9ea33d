"""What the emitter must know of a graph beforehand: what is needed, what varies, and what is still to be read."""

import math
from collections.abc import Iterable, Iterator

from .arrays import MOST_CHOICES
from .graph import IMPURE, Block, Node, Var, all_nodes

# Up to this size, an array that is written at computed places stays in registers.
MOST_REWRITTEN = 16
_WRITING = frozenset({"cond", "dot", "dynamic_update_slice", "scatter", "while"})


def _needs(node: Node, i: int) -> Iterable[Var]:
    """What output `i` is computed from."""
    if node.name == "while":
        return [node.inputs[i], node.blocks[0].results[0], node.blocks[1].results[i]]
    return [*node.inputs, *(block.results[i] for block in node.blocks)]


def prune(graph: Block) -> None:
    """Drop what no result needs, down to single entries of a loop's carry."""
    sources = {x: (node, i) for node in all_nodes(graph) for i, x in enumerate(node.outputs)}
    needed, waiting = set(), list(graph.results)
    while waiting:
        if (x := waiting.pop()) not in needed:
            needed.add(x)
            waiting += _needs(*sources[x])
    _keep(graph, needed, 0)


def _keep(block: Block, needed: set[Var], depth: int) -> None:
    block.nodes = [node for node in block.nodes if not needed.isdisjoint(node.outputs)]
    for node in block.nodes:
        if node.blocks:
            kept = [i for i, x in enumerate(node.outputs) if x in needed]
            node.outputs = [node.outputs[i] for i in kept]
            node.inputs = [node.inputs[i] for i in kept] if node.name == "while" else node.inputs
            for inner in node.blocks[node.name == "while" :]:
                inner.results = [inner.results[i] for i in kept]
        for inner in node.blocks:
            _keep(inner, needed, depth + 1)
    for x in (*(x for node in block.nodes for x in node.inputs), *block.results):
        x.uses += 1 + (x.depth != depth)


def _may_vary(node: Node, i: int) -> bool:
    if node.name in ("odesolve_count_lanes", "odesolve_sum_lanes") or node.params.get("sums_lanes"):
        return any(x.is_varying for x in node.inputs[2:])  # What a product is added to.
    return node.name in IMPURE or any(x.is_varying for x in _needs(node, i))


def mark_varying(graph: Block) -> None:
    nodes, changed = list(all_nodes(graph)), True
    while changed:
        changed = False
        for node in nodes:
            for i, x in enumerate(node.outputs):
                if not x.is_varying and _may_vary(node, i):
                    x.is_varying = changed = True


def _indexed(node: Node) -> Iterator[Var]:
    if node.name in ("dynamic_slice", "gather") and not all(x.is_static for x in node.inputs[1:]):
        sizes = zip(node.inputs[0].shape, node.params["slice_sizes"], strict=True)
        if math.prod(size for size, taken in sizes if size > taken) > MOST_CHOICES:
            yield node.inputs[0]
    is_rewritten = node.name in ("dynamic_update_slice", "scatter") and node.outputs[0].size > MOST_REWRITTEN
    if is_rewritten and not all(x.is_static for x in node.inputs[2:]):
        yield node.outputs[0]


def mark_indexed(block: Block) -> None:
    for node in block.nodes:
        for x in _indexed(node):
            x.is_indexed = True
        for inner in node.blocks:
            mark_indexed(inner)
        for inner in node.blocks[node.name == "while" :]:
            for x, result in zip(node.outputs, inner.results, strict=True):
                x.is_indexed |= result.is_indexed


def _arrays(variables: Iterable[Var]) -> set[Var]:
    return {x for x in variables if x.size > 1}


def _free(node: Node) -> set[Var]:
    """The arrays that its blocks read from outside."""
    read, defined = set[Var](), set(node.outputs)
    for inner in (node, *(x for block in node.blocks for x in all_nodes(block))):
        defined.update(inner.outputs)
        read.update(*(block.results for block in inner.blocks), inner.inputs if inner is not node else ())
    return _arrays(read - defined)


def mark_live(block: Block, after: set[Var]) -> set[Var]:
    """Given the arrays that are read after a block, return those that are read from its start."""
    live = after | _arrays(block.results)
    for node in reversed(block.nodes):
        live.difference_update(node.outputs)
        if node.name == "while":
            live |= _free(node)
            mark_live(node.blocks[0], mark_live(node.blocks[1], live) | _arrays(node.outputs))
        if node.name in _WRITING:
            node.live = frozenset(live)
        if node.name == "cond":
            live = set().union(*(mark_live(inner, live) for inner in node.blocks))
        live |= _arrays(node.inputs)
    return live
