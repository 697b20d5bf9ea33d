"""Terms: the pieces f(t, y) dx(t) of a differential equation."""

import abc
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.checks import require_function, require_instance
from .._core.errors import InputError
from .._core.trees import scale
from .._core.types import PyTree, Scalar
from .._linalg.pattern import as_sparsity
from .._paths.brownian import AbstractBrownianPath
from .conform import conform
from .options import as_mass_matrix, check_derivatives

Field = TypeVar("Field")
Control = TypeVar("Control")
Terms = TypeVar("Terms")


class AbstractTerm(eqx.Module, Generic[Field, Control]):
    """A vector field f, a control x, and the product that makes them an increment f(t, y) Δx of the state."""

    @abc.abstractmethod
    def vf(self, t: Scalar, y: PyTree, args: PyTree) -> Field:
        """The vector field."""

    @abc.abstractmethod
    def contr(self, t0: Scalar, t1: Scalar, **kwargs: Any) -> Control:
        """The control's increment from `t0` to `t1`."""

    @abc.abstractmethod
    def prod(self, vf: Field, control: Control) -> PyTree:
        """The increment of the state. It must be linear in each argument."""

    def vf_prod(self, t: Scalar, y: PyTree, args: PyTree, control: Control) -> PyTree:
        """`prod(vf(t, y, args), control)`. Override it where the product is cheaper than the field."""
        return self.prod(self.vf(t, y, args), control)

    def is_vf_expensive(self, t0: Scalar, t1: Scalar, y: PyTree, args: PyTree) -> bool:
        """Whether a solver should call `vf_prod` rather than keep the result of `vf`."""
        return False


class ODETerm(AbstractTerm):
    """The term f(t, y, args) dt, for dy/dt = f(t, y, args).

    `vector_field` returns a pytree like `y`. Its leaves may be lists or numbers that broadcast to those of `y`.

    The other arguments are for stiff solvers. Rows and columns count the components of `y` in the order of
    `jax.flatten_util.ravel_pytree`.

    Args:
        vector_field: f(t, y, args).
        mass_matrix: M or its diagonal, for M dy/dt = f, or a function of `(t, y, args)` that returns either. It may
            be singular, for a DAE of any index that the pattern shows.
        jacobian: How to get ∂f/∂y: "forward", "reverse", "finite_difference", or a function of `(t, y, args)` that
            returns the matrix, which may be sparse. By default, the first of the three that the field allows.
        time_derivative: A function of `(t, y, args)` for ∂f/∂t, which Rosenbrock methods use.
        jacobian_sparsity: An array or SciPy sparse matrix that is nonzero wherever ∂f/∂y or M can be. `jacobian` may
            then return just these entries, row by row. It is detected above 48 states, or at any size with "auto".

    Example:
        >>> import odesolve
        >>> decay = odesolve.ODETerm(lambda t, y, rate: -rate * y)
        >>> float(decay.vf(0.0, 3.0, 2.0))
        -6.0
    """

    vector_field: Callable[[Scalar, PyTree, PyTree], PyTree]
    mass_matrix: Any = eqx.field(default=None, kw_only=True, converter=as_mass_matrix)
    jacobian: Callable[[Scalar, PyTree, PyTree], PyTree] | str | None = eqx.field(default=None, kw_only=True)
    time_derivative: Callable[[Scalar, PyTree, PyTree], PyTree] | None = eqx.field(default=None, kw_only=True)
    jacobian_sparsity: Any = eqx.field(default=None, kw_only=True, converter=as_sparsity, static=True)

    def __check_init__(self) -> None:
        require_function("vector_field", self.vector_field, "t", "y", "args")
        check_derivatives(self.jacobian, self.time_derivative)

    def vf(self, t: Scalar, y: PyTree, args: PyTree) -> PyTree:
        try:
            value = self.vector_field(t, y, args)
        except TypeError as error:
            if type(y) in (list, tuple):
                error.add_note(f"`y` is a {type(y).__name__}, as `y0` is. To get an array, pass `jnp.array(y0)`.")
            raise
        return conform(value, y, "The vector field")

    def contr(self, t0: Scalar, t1: Scalar, **kwargs: Any) -> Scalar:
        return t1 - t0

    def prod(self, vf: PyTree, control: Scalar) -> PyTree:
        return jax.tree.map(lambda x: scale(control, x) if eqx.is_inexact_array(x) else control * x, vf)


def _total(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: functools.reduce(jnp.add, leaves), *trees)


class MultiTerm(AbstractTerm, Generic[Terms]):
    """The sum of several terms. Its fields and controls are tuples with an entry for each.

    Example:
        >>> from odesolve import MultiTerm, ODETerm
        >>> both = MultiTerm(ODETerm(lambda t, y, args: -y), ODETerm(lambda t, y, args: 5.0))
        >>> float(both.vf_prod(0.0, 1.0, None, both.contr(0.0, 0.5)))
        2.0
    """

    terms: tuple[AbstractTerm, ...]

    def __init__(self, *terms: AbstractTerm) -> None:
        if not terms:
            raise InputError("`MultiTerm` needs at least one term.")
        for i, term in enumerate(terms):
            require_instance(f"terms[{i}]", term, AbstractTerm, "ODETerm(vector_field)")
        self.terms = terms

    def vf(self, t: Scalar, y: PyTree, args: PyTree) -> tuple[PyTree, ...]:
        return tuple(term.vf(t, y, args) for term in self.terms)

    def contr(self, t0: Scalar, t1: Scalar, **kwargs: Any) -> tuple[PyTree, ...]:
        return tuple(term.contr(t0, t1, **kwargs) for term in self.terms)

    def prod(self, vf: tuple[PyTree, ...], control: tuple[PyTree, ...]) -> PyTree:
        return _total([term.prod(f, x) for term, f, x in zip(self.terms, vf, control, strict=True)])

    def vf_prod(self, t: Scalar, y: PyTree, args: PyTree, control: tuple[PyTree, ...]) -> PyTree:
        return _total([term.vf_prod(t, y, args, x) for term, x in zip(self.terms, control, strict=True)])

    def is_vf_expensive(self, t0: Scalar, t1: Scalar, y: PyTree, args: PyTree) -> bool:
        return any(term.is_vf_expensive(t0, t1, y, args) for term in self.terms)


def is_term(x: Any) -> bool:
    return isinstance(x, AbstractTerm)


def brownian_paths(terms: PyTree) -> list[AbstractBrownianPath]:
    """Those that drive a term. One that an `ODETerm`'s field reads makes a random ODE, and no SDE."""
    leaves = jax.tree.leaves(terms, is_leaf=lambda x: isinstance(x, AbstractBrownianPath) or type(x) is ODETerm)
    return [x for x in leaves if isinstance(x, AbstractBrownianPath)]


def ode_terms(terms: PyTree) -> list[ODETerm]:
    """Every `ODETerm`, however it is wrapped."""
    return [x for x in jax.tree.leaves(terms, is_leaf=lambda x: isinstance(x, ODETerm)) if isinstance(x, ODETerm)]


def term_with_mass(terms: PyTree) -> ODETerm | None:
    given = [term for term in ode_terms(terms) if term.mass_matrix is not None]
    if len(given) > 1:
        raise InputError(f"A `mass_matrix` belongs to the whole equation, but {len(given)} terms have one. Keep one.")
    return next(iter(given), None)
