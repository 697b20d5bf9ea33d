"""A field whose switches can be held on given levels, and the positions that decide those levels."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from .._core.trees import cast, pick, widest_dtype
from .._core.types import Leaves, PyTree
from .._tracing.closure import Converted
from .._tracing.jaxprs import Environment, Rule, apply_equation
from .flatten import is_gate
from .sites import Motion, Site, Sites
from .stairs import Stairs, held_value


class Levels(NamedTuple):
    """One for each element of a switch. Where it is NaN, the switch is not held, and the field computes it."""

    timed: Array
    watched: Array


class Group(NamedTuple):
    """Switches on one kind of stairs, none of which follows from another. They are handled as one vector."""

    sites: list[Site]
    motion: Motion
    part: slice  # Of the timed or the watched levels.


class Staircase(NamedTuple):
    """The stairs of a group at one time and state, as vectors."""

    position: Array
    level: Callable[[Array], Array]
    edge: Callable[[Array], Array]

    def margin(self, k: Array) -> Array:
        """How far each position lies inside level `k`."""
        above, below = self.position - self.edge(k), self.edge(k + 1) - self.position
        return jnp.where(above < below, above, below)


def _grouped(sites: list[Site]) -> list[Group]:
    members: dict[Any, list[Site]] = {}
    for i, site in enumerate(sites):
        kind = site.flow.depth, site.flow.motion, i if site.stairs.fixed else site.stairs
        members.setdefault(kind, []).append(site)
    groups = sorted(members.values(), key=lambda group: group[0].flow.depth)
    ends = itertools.pairwise(itertools.accumulate((sum(x.aval.size for x in group) for group in groups), initial=0))
    return [Group(group, group[0].flow.motion, slice(*pair)) for group, pair in zip(groups, ends, strict=True)]


def size_of(groups: list[Group]) -> int:
    return groups[-1].part.stop if groups else 0


def each_element(groups: list[Group], flag: Callable[[Site], bool]) -> np.ndarray:
    sites = [site for group in groups for site in group.sites]
    return np.repeat(np.array(list(map(flag, sites)), bool), np.array([x.aval.size for x in sites], int))


class SwitchedField:
    """`function` is flat, and takes its `constants`, the time in the solver's direction, and the state."""

    def __init__(self, function: Converted, constants: Leaves, found: Sites) -> None:
        self.function, self.constants, sites = function, constants, found.located
        self.may_pulse, self.reads_tables = found.may_pulse, found.reads_tables
        self.timed = _grouped([x for x in sites if x.flow.motion != Motion.WATCHED])
        self.watched = _grouped([x for x in sites if x.flow.motion == Motion.WATCHED])
        dtypes = [x.aval.dtype for site in sites for x in site.equation.invars]  # type: ignore[attr-defined]
        self.dtype = widest_dtype([function.in_avals[0].dtype, *(x for x in dtypes if jnp.issubdtype(x, jnp.floating))])
        self._places: dict[int, tuple[Site, int]] = {}
        for group in self.timed + self.watched:
            starts = itertools.accumulate((site.aval.size for site in group.sites), initial=group.part.start)
            self._places |= {id(x.equation): (x, start) for x, start in zip(group.sites, starts, strict=False)}

    def constants_of(self, groups: list[Group]) -> Leaves:
        """Those that can move the switches."""
        sources = frozenset().union(*(site.flow.sources for group in groups for site in group.sites))
        return pick(self.constants, [i in sources for i in range(len(self.constants))])

    def _holding(self, levels: Levels, are_timed_held: bool) -> Rule:
        def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
            if id(equation) not in self._places:
                return apply_equation(equation, operands)
            site, start = self._places[id(equation)]
            is_watched = site.flow.motion == Motion.WATCHED
            k = levels[is_watched][start : start + site.aval.size].reshape(site.aval.shape)
            held = held_value(equation, site.stairs, jnp.where(k == k, k, 0), operands)
            if are_timed_held and not is_watched:
                return [held]
            return [jnp.where(k == k, held, apply_equation(equation, operands)[0])]

        return apply

    def __call__(self, constants: Leaves, levels: Levels, t: Array, y: PyTree) -> PyTree:
        return self.function.with_rule(self._holding(levels, False), constants, t, y)

    def _operands(self, sites: list[Site], levels: Levels, t: Array, y: PyTree) -> list[Leaves]:
        """Without a state, they must be those of timed switches."""
        jaxpr, arguments = self.function.jaxpr, [*self.constants, t, *jax.tree.leaves(y)]
        environment, rule = Environment(jaxpr.invars[: len(arguments)], arguments), self._holding(levels, y is None)
        needed, equations = {id(x) for site in sites for x in site.equation.invars}, []
        for equation in reversed(jaxpr.eqns):
            if not needed.isdisjoint(map(id, equation.outvars)):
                equations.append(equation.replace(invars=equation.invars[1:]) if is_gate(equation) else equation)
                needed.update(id(x) for x in equations[-1].invars if not isinstance(x, Literal))
        environment.run(equations[::-1], lambda equation, x: x if is_gate(equation) else rule(equation, x))
        return [environment.read(site.equation.invars) for site in sites]

    def staircases(self, groups: list[Group], levels: Levels, t: Array, y: PyTree = None) -> list[Staircase]:
        operands = iter(self._operands([site for group in groups for site in group.sites], levels, t, y))
        return [self._staircase(group.sites, [next(operands) for _ in group.sites]) for group in groups]

    def _staircase(self, sites: list[Site], operands: list[Leaves]) -> Staircase:
        def position(site: Site, operands: Leaves) -> Array:
            return cast(jnp.broadcast_to(site.stairs.position(*operands), site.aval.shape), self.dtype).ravel()

        stairs: Stairs = sites[0].stairs
        shape = sites[0].aval.shape if stairs.fixed else -1
        return Staircase(
            jnp.concatenate(list(map(position, sites, operands))),
            lambda x: stairs.level(x.reshape(shape), operands[0]).ravel(),
            lambda k: stairs.edge(k.reshape(shape), operands[0]).ravel(),
        )

    def margins(self, groups: list[Group], levels: Levels, t: Array, y: PyTree = None) -> Array:
        own, staircases = levels[groups is self.watched], self.staircases(groups, levels, t, y)
        return jnp.concatenate([x.margin(own[group.part]) for x, group in zip(staircases, groups, strict=True)])
