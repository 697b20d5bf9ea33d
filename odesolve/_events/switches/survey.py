"""Looking for switches in the terms of an equation, and making terms in which they can be held."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util

from ..._core.avals import vary, varying_axes
from ..._core.derivatives import refusing_derivative
from ..._core.direction import directed
from ..._core.kinds import is_numeric
from ..._core.overrides import keeps
from ..._core.trees import cast, pick, stop_gradient
from ..._core.types import Leaves, PyTree
from ..._field.continuity import Continuity
from ..._field.flatten import any_jumps, flattened
from ..._field.hidden import Suspect, find_suspects
from ..._field.sites import Site, Sites, find_sites
from ..._field.switched import Levels, SwitchedField, size_of
from ..._terms.base import is_term
from ..._terms.control import ControlTerm
from ..._terms.directed import is_ode, summands, undirect
from ..._terms.equation import Equation
from ..._terms.replacing import with_fields
from ..._tracing.closure import Converted, closure_convert
from ..._tracing.jit import split_arrays


class Hold(NamedTuple):
    """What a field is given besides the time and the state."""

    window: Array  # It sees no time outside this.
    levels: Levels


class Survey(NamedTuple):
    equation: Equation
    function: Converted  # The flat fields of all the terms, of the time in the solver's direction and the state.
    constants: Leaves
    sites: Sites
    continuity: Continuity
    suspects: frozenset[Suspect]

    def reads_time(self, site: Site | Suspect) -> bool:
        return len(self.constants) in site.sources

    def reads_state(self, site: Site | Suspect) -> bool:
        return max(site.sources) > len(self.constants)

    def inputs_of(self, sites: Sequence[Site | Suspect]) -> Leaves:
        """The constants that can move these `sites` other than through the state."""
        sources = frozenset().union(*(site.sources for site in sites))
        return pick(self.constants, [i in sources for i in range(len(self.constants))])

    def refusing_derivative(self, tree: PyTree, why: str, cure: str, t0: PyTree = None) -> PyTree:
        """`tree`, for a solve that locates no switch. A derivative that is sure to move one in time is an error."""
        timed = [x for x in self.sites.located if not (self.reads_state(x) or x.is_fixed)]
        for site in (x for x in timed if not self.continuity.holds_at(x.equation)):
            place = source_info_util.summarize(site.equation.source_info)
            message = (
                f"This derivative would leave out that a switch{place and f' at {place}'} in the vector field moves, "
                f"which is not located {why}. {cure}. To take the derivative without that part, pass "
                "`locate_switches=False`."
            )
            tree = refusing_derivative(tree, (self.inputs_of([site]), t0), message)
        return tree


def can_be_held(term: Any) -> bool:
    return is_ode(term) or keeps(term, ControlTerm, "vf", "vf_prod")


def survey(equation: Equation, func: Callable[..., PyTree], others: Sequence[Any] = ()) -> Survey | None:
    """`None` if nothing may jump. `func` is the solver's, for terms that each see only a part of the state.

    The `others`, each a function of `(t, y)` or `None`, count as the last fields.
    """
    terms = undirect(equation.terms)[0]
    is_smooth = equation.traced is not None and not equation.traced.may_jump
    if (is_smooth and all(fn is None for fn in others)) or not (is_term(terms) or is_ode(terms)):
        return None

    def fields(solver_time: Array, y: PyTree) -> PyTree:
        t, args, layout = directed(equation.direction, solver_time), equation.args, equation.layout
        if not is_term(terms):
            found = [func(terms, t, y, args)]
        elif equation.grouped is not None:
            found = [layout.unpack(equation.grouped(solver_time, layout.pack(y)))]
        else:
            found = [x.vf(t, y, args) if can_be_held(x) else None for x in summands(terms)]
        return split_arrays([*found, *(fn and fn(t, y) for fn in others)], is_numeric)

    function, constants = closure_convert(fields, equation.t0, equation.layout.unpack(equation.y0), hoist=False)
    has_jumps = any_jumps(function.jaxpr.eqns)
    if has_jumps:
        function, constants = flattened(function, constants)
    continuity, suspects = Continuity(function.jaxpr), find_suspects(function.jaxpr, constants)
    sites = find_sites(function.jaxpr, len(constants), continuity) if has_jumps else Sites([], [])
    is_found = sites.located or sites.others or suspects
    return Survey(equation, function, constants, sites, continuity, suspects) if is_found else None


def released(field: SwitchedField, t0: Array) -> Hold:
    """The hold in which the field is just as it was written."""
    levels = Levels(*(jnp.full(size_of(groups), np.nan, field.dtype) for groups in (field.timed, field.watched)))
    return vary(Hold(jnp.full(2, np.inf, t0.dtype) * np.array([-1, 1], t0.dtype), levels), varying_axes(t0))


def _shown(equation: Equation, field: SwitchedField, hold: Hold, t: Array) -> Array:
    """A step ends at its switch exactly, but a branch may be singular there."""
    t = directed(equation.direction, cast(t, equation.t0.dtype))
    return t + stop_gradient(jnp.clip(t, *hold.window) - t) if field.timed else t


def held_field(equation: Equation, field: SwitchedField, hold: Hold, place: int) -> Callable[..., PyTree]:
    """It closes over the arrays of `hold`, for which each step's context puts in others."""

    def held(t: Array, y: PyTree, *_: PyTree) -> PyTree:
        arrays, skeleton = field(field.constants, hold.levels, _shown(equation, field, hold, t), y)
        return skeleton.fill(arrays)[place]

    return held


def held_terms(equation: Equation, field: SwitchedField, hold: Hold) -> PyTree:
    def vector_field(place: int, term: Any) -> Callable[..., PyTree] | None:
        return held_field(equation, field, hold, place) if can_be_held(term) else None

    def derivative(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return lambda t, y, args: fn(directed(equation.direction, _shown(equation, field, hold, t)), y, args)

    return with_fields(undirect(equation.terms)[0], vector_field, derivative)
