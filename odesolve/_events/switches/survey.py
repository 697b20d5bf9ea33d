"""Looking for switches in the terms of an equation, and making terms in which they can be held."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util

from ..._core.avals import vary, varying_axes
from ..._core.derivatives import with_caveat
from ..._core.direction import directed
from ..._core.overrides import keeps
from ..._core.trees import cast, is_numeric, pick, stop_gradient
from ..._core.types import Leaves, PyTree
from ..._field.flatten import any_jumps, flattened
from ..._field.sites import Site, Sites, find_sites
from ..._terms.base import is_term
from ..._terms.control import ControlTerm
from ..._terms.directed import is_ode, summands, undirect
from ..._terms.equation import Equation
from ..._terms.replacing import with_fields
from ..._tracing.closure import Converted, closure_convert
from ..._tracing.jit import split_arrays
from .field import Levels, SwitchedField, size_of


class Hold(NamedTuple):
    """What a field is given besides the time and the state."""

    window: Array  # It sees no time outside this.
    levels: Levels


class Survey(NamedTuple):
    equation: Equation
    function: Converted  # The flat fields of all the terms, of the time in the solver's direction and the state.
    constants: Leaves
    sites: Sites

    def with_caveat(self, tree: PyTree, sites: Sequence[Site], why: str, cure: str) -> PyTree:
        """`tree`, whose derivative in anything that can move one of these unlocated `sites` comes with a warning."""
        if not sites:
            return tree
        sources, count = frozenset().union(*(site.flow.sources for site in sites)), len(self.constants)
        moving = pick(self.constants, [i in sources for i in range(count)])
        inputs = (self.constants, self.equation.y0) if max(sources) > count else moving
        place = source_info_util.summarize(sites[0].equation.source_info)
        return with_caveat(tree, (inputs, self.equation.t0), caveat(f"a switch{place and f' at {place}'}", why, cure))


def caveat(what: str, why: str, cure: str) -> str:
    return (
        f"This derivative may be wrong: it leaves out that {what} in the vector field moves, which was not located "
        f"{why}. {cure}. `locate_switches=False` accepts that without a warning."
    )


def can_be_held(term: Any) -> bool:
    return is_ode(term) or keeps(term, ControlTerm, "vf", "vf_prod")


def survey(equation: Equation, func: Callable[..., PyTree], others: Sequence[Any] = ()) -> Survey | None:
    """`None` if there is no switch. `func` is the solver's, for terms that each see only a part of the state.

    The `others`, each a function of `(t, y)` or `None`, count as the last fields.
    """
    terms = undirect(equation.terms)[0]
    is_smooth = equation.traced is not None and not equation.traced.may_jump
    if (is_smooth and all(fn is None for fn in others)) or not (is_term(terms) or is_ode(terms)):
        return None

    def fields(t: Array, y: PyTree) -> PyTree:
        t, args = directed(equation.direction, t), equation.args
        if not is_term(terms):
            found = [func(terms, t, y, args)]
        else:
            found = [x.vf(t, y, args) if can_be_held(x) else None for x in summands(terms)]
        return split_arrays([*found, *(fn and fn(t, y) for fn in others)], is_numeric)

    function, constants = closure_convert(fields, equation.t0, equation.layout.unpack(equation.y0), hoist=False)
    if not any_jumps(function.jaxpr.eqns):
        return None
    function, constants = flattened(function, constants)
    sites = find_sites(function.jaxpr, len(constants))
    return Survey(equation, function, constants, sites) if any(sites) else None


def released(field: SwitchedField, t0: Array) -> Hold:
    """The hold in which the field is just as it was written."""
    levels = Levels(*(jnp.full(size_of(groups), np.nan, field.dtype) for groups in (field.timed, field.watched)))
    return vary(Hold(jnp.full(2, np.inf, t0.dtype) * np.array([-1, 1], t0.dtype), levels), varying_axes(t0))


def _shown(equation: Equation, field: SwitchedField, hold: Hold, t: Array) -> Array:
    """A step ends at its switch exactly, but a branch may be singular there."""
    t = directed(equation.direction, cast(t, equation.t0.dtype))
    return t + stop_gradient(jnp.clip(t, *hold.window) - t) if field.timed else t


def held_field(equation: Equation, field: SwitchedField, hold: Hold, place: int) -> Callable[..., PyTree]:
    """It closes over the arrays of `hold`, for which `rebound` can put in others."""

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
