"""Checking that terms suit a solver."""

import typing
from typing import Any

import jax

from .._core.checks import require_instance, show
from .._core.errors import InputError
from .._core.types import PyTree
from .base import AbstractTerm, MultiTerm, is_term


def check_terms(terms: PyTree, structure: PyTree, solver: str) -> None:
    """`structure` is a solver's `term_structure`: a pytree of term classes."""
    if structure in type(terms).__mro__:
        return
    if callable(terms) and not isinstance(terms, type | AbstractTerm):
        raise InputError(f"`terms` must be a term, but got the function {show(terms)}. Write `ODETerm(vector_field)`.")
    leaves, given = jax.tree.flatten(terms, is_leaf=is_term)
    for leaf in leaves:
        require_instance("terms", leaf, AbstractTerm, "ODETerm(vector_field)")
    kinds, expected = jax.tree.flatten(structure)
    if given != expected or not all(map(_matches, leaves, kinds)):
        came, needs = jax.tree.map(_form_of_term, terms, is_leaf=is_term), jax.tree.map(_form_of_kind, structure)
        cure = " To add terms together, write `MultiTerm(first, second)`." if len(leaves) > len(kinds) == 1 else ""
        raise InputError(f"`{solver}` needs `terms` of the form {needs}, but got {came}.{cure}".replace("'", ""))


def _summand_kinds(kind: Any) -> tuple[Any, ...]:
    """The terms that `MultiTerm[tuple[...]]` names, if it names each."""
    parameters = typing.get_args(kind) if typing.get_origin(kind) is MultiTerm else ()
    parts = typing.get_args(parameters[0]) if len(parameters) == 1 else ()
    return () if Ellipsis in parts else parts


def _form_of_kind(kind: Any) -> str:
    if parts := _summand_kinds(kind):
        is_sde = parts == (AbstractTerm, AbstractTerm)
        return f"MultiTerm({'drift, diffusion' if is_sde else ', '.join(map(_form_of_kind, parts))})"
    return getattr(kind, "__name__", str(kind))


def _form_of_term(term: AbstractTerm) -> str:
    parts = f"({', '.join(map(_form_of_term, term.terms))})" if isinstance(term, MultiTerm) else ""
    return type(term).__name__ + parts


def no_keywords(kind: Any) -> PyTree:
    return tuple(map(no_keywords, _summand_kinds(kind))) or {}


def _matches(term: AbstractTerm, kind: Any) -> bool:
    origin, parameters = typing.get_origin(kind) or kind, typing.get_args(kind)
    if not isinstance(origin, type) or typing.get_origin(kind) is type(int | str):
        return any(_matches(term, option) for option in parameters) if parameters else True
    if not isinstance(term, origin):
        return False
    if not ((parts := _summand_kinds(kind)) and isinstance(term, MultiTerm)):
        return True
    return len(parts) == len(term.terms) and all(map(_matches, term.terms, parts))
