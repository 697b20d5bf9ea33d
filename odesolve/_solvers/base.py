"""The public solver protocol, which users subclass and call by hand."""

import abc
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import optimistix as optx

from .._core.errors import InputError
from .._core.overrides import ModuleMeta
from .._core.types import PyTree, Scalar
from .._paths.local import AbstractLocalInterpolation
from .._terms.base import brownian_paths, is_term, ode_terms
from .._terms.directed import is_ode
from .._terms.equation import Equation
from .._terms.implicit import ResidualTerm
from .._terms.structure import no_keywords
from .adapter import SolverAdapter
from .method import Accuracy, Method
from .root_finder import with_tolerances

SolverState = TypeVar("SolverState")


class _SolverMeta(ModuleMeta):
    def __call__(cls, *args: Any, **options: Any) -> Any:
        """SciPy has classes of the same names, which are given the problem."""
        if len(args) >= 3 and callable(args[0]) and cls.__module__.startswith("odesolve"):
            name = cls.__name__
            raise InputError(
                f"`{name}` is not given the problem, as SciPy's is. Call `solve_ivp(fun, (t0, t1), y0, {name}())`."
            )
        return super().__call__(*args, **options)

    def __instancecheck__(cls, instance: Any) -> bool:
        """A wrapped solver counts as the one inside too: `HalfSolver(Euler())` is an `AbstractItoSolver`."""
        wraps = AbstractWrappedSolver in type(instance).__mro__
        return super().__instancecheck__(instance) or (wraps and isinstance(getattr(instance, "solver", None), cls))


class AbstractSolver(eqx.Module, Generic[SolverState], metaclass=_SolverMeta):
    """A method for one step.

    A subclass sets `term_structure`, a pytree of the term classes that it takes, and `interpolation_cls`, which
    is called as `interpolation_cls(t0=t0, t1=t1, **dense_info)`. Within `diffeqsolve`, its time always increases:
    the terms that it receives undo the sign in a backward solve.
    """

    term_structure: eqx.AbstractClassVar[PyTree]
    interpolation_cls: eqx.AbstractClassVar[Callable[..., AbstractLocalInterpolation]]

    @property
    def term_compatible_contr_kwargs(self) -> PyTree:
        """The keyword arguments that the solver passes to each term's `contr`."""
        return jax.tree.map(no_keywords, self.term_structure)

    def order(self, terms: PyTree) -> int | None:
        """The order of convergence on an ODE."""
        return None

    def strong_order(self, terms: PyTree) -> Scalar | None:
        """The strong order of convergence on an SDE."""
        return None

    def error_order(self, terms: PyTree) -> Scalar | None:
        """The power of the step size at which the error estimate shrinks."""
        if not brownian_paths(terms):
            return self.order(terms)
        order = self.strong_order(terms)
        return None if order is None else order + 0.5

    @abc.abstractmethod
    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> SolverState:
        """The solver's state before a first step from `t0` to `t1`."""

    @abc.abstractmethod
    def step(
        self,
        terms: PyTree,
        t0: Scalar,
        t1: Scalar,
        y0: PyTree,
        args: PyTree,
        solver_state: SolverState,
        made_jump: Scalar,
    ) -> tuple[PyTree, PyTree | None, dict[str, PyTree], SolverState, Any]:
        """Step from `t0` to `t1`; `made_jump` says that the field is discontinuous at `t0`.

        Returns:
            `y1`, its error estimate or `None`, the `dense_info`, the new state, and a `RESULTS` member.
        """

    @abc.abstractmethod
    def func(self, terms: PyTree, t0: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        """The vector field, from which a controller can choose the first step."""

    def _bind(self, equation: Equation, accuracy: Accuracy) -> Method:
        """How the driver steps. A built-in solver goes round `step`, unless a subclass has overridden it."""
        return SolverAdapter(with_tolerances(self, accuracy, equation), equation)

    def _takes_mass_matrix(self) -> bool:
        return False


class AbstractAdaptiveSolver(AbstractSolver[SolverState]):
    """A solver whose `step` gives an error estimate."""


class AbstractImplicitSolver(AbstractSolver[SolverState]):
    """A solver that solves equations in each step, with an Optimistix `root_finder` and up to `root_find_max_steps`."""

    root_finder: eqx.AbstractVar[optx.AbstractRootFinder]
    root_find_max_steps: eqx.AbstractVar[int]


class AbstractItoSolver(AbstractSolver[SolverState]):
    """A solver that converges to the Itô solution of an SDE."""


class AbstractStratonovichSolver(AbstractSolver[SolverState]):
    """A solver that converges to the Stratonovich solution of an SDE."""


class AbstractWrappedSolver(AbstractSolver[SolverState]):
    """A solver that is built on another, `solver`."""

    solver: eqx.AbstractVar[AbstractSolver]


def require_mass_support(solver: AbstractSolver, terms: PyTree) -> None:
    residuals = [x for x in jax.tree.leaves(terms, is_leaf=_is_residual) if _is_residual(x)]
    if not residuals and all(term.mass_matrix is None for term in ode_terms(terms)):
        return
    if not solver._takes_mass_matrix():
        raise InputError(
            f"`{type(solver).__name__}` cannot take a `{'ResidualTerm' if residuals else 'mass_matrix'}`. "
            "Use `Rodas4`, `Rodas4P`, `Rodas5P`, `Radau5` or `BDF`."
        )
    if residuals and not _is_residual(terms):
        raise InputError("A `ResidualTerm` is the whole equation, so it must stand alone. Add the other terms to it.")
    if not (residuals or (is_term(terms) and is_ode(terms))):
        raise InputError("A `mass_matrix` must be on an `ODETerm` that stands alone or in a `MultiTerm` of `ODETerm`s.")


def _is_residual(term: Any) -> bool:
    return isinstance(term, ResidualTerm)
