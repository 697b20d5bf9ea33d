"""Terms like the user's, with other functions in them."""

import itertools
from collections.abc import Callable
from typing import Any

from .._core.overrides import keeps, replace_fields
from .._core.types import PyTree
from .base import AbstractTerm, MultiTerm, ODETerm

Function = Callable[..., PyTree]  # Of `(t, y, args)`.


def with_fields(
    terms: AbstractTerm, field: Callable[[int, Any], Function | None], derivative: Callable[[Function], Function]
) -> AbstractTerm:
    """Each summand gets the vector field `field(its place, itself)`, if any, and `derivative` wraps its Jacobians."""
    places = itertools.count()

    def replaced(term: Any) -> AbstractTerm:
        if type(term) is MultiTerm:
            return MultiTerm(*map(replaced, term.terms))
        if (new := field(next(places), term)) is None:
            return term
        if not isinstance(term, ODETerm):
            return replace_fields(term, vector_field=new)
        given = {
            name: getattr(term, name) for name in ("mass_matrix", "jacobian", "time_derivative", "jacobian_sparsity")
        }
        options = {name: derivative(x) if callable(x) else x for name, x in given.items()}
        return replace_fields(term if keeps(term, ODETerm, "vf") else ODETerm(new), vector_field=new, **options)

    return replaced(terms)
