"""How the graphs of several ways through a function become one. What they do alike is done once."""

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from .graph import BRANCH, CAST, ELEMENT, FLAG, LITERAL, NUMBER, STACK, TAKE, Node, blank, kind, literal

Cases = tuple[Node | None, ...]
"""A node for each value of an index, or `None` where it does not matter."""
Plan = tuple[Sequence[Cases], Callable[..., Node]]
"""The choices that are to be made first, and a function of their nodes."""


def _are_equal(a: Node, b: Node) -> bool:
    """Of two that have no arguments."""
    if not (a.is_known and b.is_known) or a.like is b.like:
        return a.like is b.like and (a.op is b.op or a.is_known)
    return a.like == b.like if type(a.like) is type(b.like) is float else np.array_equal(a.like, b.like)


def _correspond(a: Node, b: Node) -> bool:
    if not a.args or a.op != b.op or a.options != b.options or len(a.args) != len(b.args):
        return False
    return all(x.like is y.like or kind(x) == kind(y) for x, y in zip(a.args, b.args, strict=True))


def branch(condition: Node, a: Node, b: Node) -> Node:
    return Node(BRANCH, (condition, a, b), blank(*kind(a)))


def merged(condition: Node, first: Node, second: Node) -> Node:
    """`first if condition else second`."""
    done: dict[tuple[Node, Node], Node] = {}
    waiting = [(first, second)]
    while waiting:
        a, b = pair = waiting[-1]
        if a is b or (not a.args and not b.args and _are_equal(a, b)):
            done[pair] = a
        elif pair in done:
            pass
        elif not _correspond(a, b):
            done[pair] = branch(condition, a, b)
        elif missing := [x for x in zip(a.args, b.args, strict=True) if x[0] is not x[1] and x not in done]:
            waiting += missing
            continue
        else:
            args = tuple([done.get(x, x[0]) for x in zip(a.args, b.args, strict=True)])
            done[pair] = a if args == a.args else Node(a.op, args, a.like, a.options)
        waiting.pop()
    return done[first, second]


def chosen(index: Node, cases: Cases) -> Node:
    """`cases[index]`. Numbers that differ become a table, so the graph grows only with the formulas that differ."""
    done: dict[Cases, Node] = {}
    plans: dict[Cases, Plan] = {}
    waiting = [cases]
    while waiting:
        parts, combined = plans.get(own := waiting[-1]) or plans.setdefault(own, _plan(index, own))
        if missing := [x for x in parts if x not in done]:
            waiting += missing
        elif waiting.pop() not in done:
            done[own] = combined(*map(done.get, parts))
    return done[cases]


def looked_up(index: Node, values: Sequence[object]) -> Node:
    table = np.array(values)
    if index.op is TAKE and index.args[0].is_known:
        table, index = table[index.args[0].like], index.args[1]
    return taken(index, Node(NUMBER if table.dtype.kind in "fc" else LITERAL, (), table))


def taken(index: Node, table: Node) -> Node:
    shape, dtype = kind(table)
    return Node(TAKE, (table, index), blank(shape[1:], dtype))


def stack_of(nodes: Sequence[Node]) -> Node:
    shape, dtype = kind(nodes[0])
    return Node(STACK, tuple(nodes), blank((len(nodes), *shape), dtype), (len(nodes), *shape))


def _form(node: Node) -> Hashable:
    """Nodes of one form can be computed as one, from a choice between their arguments."""
    if node.args:
        return node.op, node.options, *map(kind, node.args)
    return None if node.is_known else node


def _is_given(node: Node) -> bool:
    """Whether it is an input, or an element of one."""
    return not node.args or (node.op in (CAST, ELEMENT) and _is_given(node.args[0]))


def _plan(index: Node, cases: Cases) -> Plan:
    first, *others = nodes = list(dict.fromkeys(filter(None, cases)))
    if all(not (first.args or x.args) and _are_equal(first, x) for x in others):
        return (), lambda: first
    if all(x.is_known for x in nodes):
        return (), lambda: looked_up(index, [(x or first).like for x in cases])
    if len({x.args[0] for x in nodes if x.args}.intersection(nodes)) > 2:  # They build on one another.
        return (), lambda: _running_sum(index, cases, nodes) or _one_of(index, cases, *nodes)
    forms = {x: _form(x) for x in nodes}
    if len(distinct := list(dict.fromkeys(forms.values()))) == 1:
        arguments = [tuple([x and x.args[i] for x in cases]) for i in range(len(first.args))]
        return arguments, lambda *args: Node(first.op, args, first.like, first.options)
    if all(map(_is_given, nodes)):
        return (), lambda: taken(index, stack_of([x or first for x in cases]))
    groups = [tuple([x if x and forms[x] == form else None for x in cases]) for form in distinct]
    return groups, functools.partial(_one_of_groups, index, groups)


def _one_of(index: Node, cases: Cases, *nodes: Node) -> Node:
    return _one_of_groups(index, [tuple([x if x is node else None for x in cases]) for node in nodes], *nodes)


def _one_of_groups(index: Node, groups: Sequence[Cases], *nodes: Node) -> Node:
    """By bisection, so that the branches are not nested deeply."""
    if len(nodes) == 1:
        return nodes[0]
    half = len(nodes) // 2
    is_early = looked_up(index, [any(members) for members in zip(*groups[:half], strict=True)])
    early, late = (_one_of_groups(index, groups[part], *nodes[part]) for part in (slice(half), slice(half, None)))
    return branch(is_early, early, late)


def _running_sum(index: Node, cases: Cases, nodes: list[Node]) -> Node | None:
    """If each case is a partial sum of one series, as with the doses so far: the series, with its later terms zero."""
    chain = list(set(nodes) - {x.args[0] for x in nodes if x.args} - {x for x in nodes if x.is_known})[:1]
    while chain and chain[-1].op in ("add", "subtract") and kind(chain[-1].args[0]) == kind(chain[0]):
        chain.append(chain[-1].args[0])
    ranks = {x: i for i, x in enumerate(reversed(chain))}
    ranks |= {x: 0 for x in nodes if chain and x.is_known and _are_equal(x, chain[-1])}
    if not all(x in ranks for x in nodes):
        return None
    rank, total = looked_up(index, [ranks[x] if x else 0 for x in cases]), chain[-1]
    least = min(ranks[x] for x in nodes)
    for i, step in enumerate(reversed(chain[:-1])):
        term, is_in = step.args[1], Node("greater", (rank, literal(i)), FLAG)
        term = term if i < least else branch(is_in, term, literal(np.zeros(*kind(term))))
        total = Node(step.op, (total, term), step.like)
    return total
