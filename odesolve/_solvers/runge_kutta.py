"""The public base classes of the methods that a Butcher tableau defines."""

import enum
from types import GenericAlias
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from .._core.errors import InputError
from .._core.overrides import keeps
from .._core.trees import zeros_like
from .._core.types import PyTree, Scalar
from .._terms.base import AbstractTerm, MultiTerm
from .._terms.equation import Equation
from .additive import additive_step
from .base import AbstractAdaptiveSolver, AbstractImplicitSolver
from .by_hand import bind_by_hand
from .explicit import ExplicitMethod, RungeKuttaInterpolation, SubclassDense, WeightedDense, explicit_step
from .method import Accuracy, Dense, Method
from .stiff.by_hand import stiff_step
from .stiff.diagonal import DiagonalMethod
from .tableau import ButcherTableau, MultiButcherTableau


class CalculateJacobian(enum.IntEnum):
    """For subclasses written on Diffrax. It has no effect: a Jacobian is renewed when convergence calls for it."""

    never = 0
    every_stage = 1
    first_stage = 2
    second_stage = 3


class AbstractRungeKutta(AbstractAdaptiveSolver):
    """A method that is given by a `tableau`. With an implicit one, it must also be an `AbstractImplicitSolver`.

    With a `MultiButcherTableau` it takes a `MultiTerm`, and the `k` of `interpolation_cls` has an entry for each term.
    `scan_kind` is accepted for compatibility and has no effect: every method works with every adjoint.
    """

    scan_kind: Literal["lax", "checkpointed", "bounded"] | None = None
    tableau: eqx.AbstractClassVar[ButcherTableau | MultiButcherTableau]
    term_structure: ClassVar[PyTree] = AbstractTerm
    calculate_jacobian: ClassVar[CalculateJacobian] = CalculateJacobian.never
    _b_error_low: ClassVar[np.ndarray | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        tableau = getattr(cls, "tableau", None)
        if isinstance(tableau, MultiButcherTableau) and cls.term_structure is AbstractTerm:
            cls.term_structure = MultiTerm[GenericAlias(tuple, (AbstractTerm,) * len(tableau.tableaus))]  # type: ignore[misc]

    def func(self, terms: PyTree, t0: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        return terms.vf(t0, y0, args)

    def _tableaus(self) -> tuple[ButcherTableau, ...]:
        return self.tableau.tableaus if isinstance(self.tableau, MultiButcherTableau) else (self.tableau,)

    def _common(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> tuple[bool, bool]:
        """Whether the field is too costly to keep, and whether a last stage can be the next step's first.

        Subclasses written on Diffrax that take their own steps ask by this name.
        """
        is_costly = terms.is_vf_expensive(t0, t1, y0, args)
        return is_costly, not is_costly and all(tableau.fsal for tableau in self._tableaus())

    def _is_explicit(self) -> bool:
        return isinstance(self.tableau, ButcherTableau) and not self.tableau.implicit

    def _has_explicit_parts_only(self) -> bool:
        return isinstance(self.tableau, MultiButcherTableau) and not any(x.implicit for x in self._tableaus())

    def _built_in(self, equation: Equation, accuracy: Accuracy) -> Any:
        if not self._is_explicit():
            return DiagonalMethod(self, self.tableau, equation, accuracy)
        tableau, kind = self._tableaus()[0], self.interpolation_cls
        dense: Dense = SubclassDense(equation, tableau, kind)
        if isinstance(kind, type) and issubclass(kind, RungeKuttaInterpolation) and "weights" in vars(kind):
            dense = WeightedDense(equation, tableau, kind.weights)
        return ExplicitMethod(equation, tableau, dense, accuracy.norm, self._b_error_low)

    def _bind(self, equation: Equation, accuracy: Accuracy) -> Method:
        if keeps(self, AbstractRungeKutta, "init", "step") and not self._has_explicit_parts_only():
            return self._built_in(equation, accuracy)
        return super()._bind(equation, accuracy)

    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        """`(True, placeholder)` if the next step can reuse this one's last stage, and otherwise `None`."""
        equation, _, y = bind_by_hand(self, terms, t0, t1, y0, args, False)
        reuses = isinstance(self.tableau, ButcherTableau) and self.tableau.fsal and equation.has_field
        return (jnp.array(True), zeros_like(equation.layout.unpack(y))) if reuses else None

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: PyTree, made_jump: Scalar
    ) -> tuple[PyTree, PyTree | None, dict[str, PyTree], PyTree, Any]:
        if self._has_explicit_parts_only():
            return additive_step(type(self).__name__, self._tableaus(), terms, t0, t1, y0, args)
        if not self._is_explicit():
            return stiff_step(self, terms, t0, t1, y0, args, solver_state, made_jump)
        equation, step, y = bind_by_hand(self, terms, t0, t1, y0, args, made_jump)
        return explicit_step(self._built_in(equation, Accuracy()), step, y, solver_state)


class AbstractERK(AbstractRungeKutta):
    """An explicit Runge–Kutta method. A subclass sets `tableau` and `interpolation_cls`, and defines `order`.

    `interpolation_cls` receives `y0`, `y1` and `k`, the stacked stages times the step's length.

    Example:
        >>> import odesolve
        >>> class RK4(odesolve.AbstractERK):
        ...     tableau = odesolve.ButcherTableau(
        ...         c=[1 / 2, 1 / 2, 1],
        ...         b_sol=[1 / 6, 1 / 3, 1 / 3, 1 / 6],
        ...         b_error=None,
        ...         a_lower=([1 / 2], [0, 1 / 2], [0, 0, 1]),
        ...     )
        ...     interpolation_cls = odesolve.ThirdOrderHermitePolynomialInterpolation.from_k
        ...
        ...     def order(self, terms):
        ...         return 4
        >>> term = odesolve.ODETerm(lambda t, y, args: y)
        >>> round(float(odesolve.diffeqsolve(term, RK4(), 0, 1, 0.05, 1.0).ys[0]), 4)
        2.7183
    """

    def __check_init__(self) -> None:
        if not all(isinstance(tableau, ButcherTableau) and not tableau.implicit for tableau in self._tableaus()):
            raise InputError(f"`{type(self).__name__}.tableau` must be a `ButcherTableau` without `a_diagonal`.")


class AbstractDIRK(AbstractRungeKutta, AbstractImplicitSolver):
    """A diagonally implicit method.

    A subclass sets a `tableau` with an `a_diagonal`, and `interpolation_cls`; defines `order`; and has the fields
    `root_finder` and `root_find_max_steps`.
    """

    calculate_jacobian: ClassVar[CalculateJacobian] = CalculateJacobian.every_stage

    def __check_init__(self) -> None:
        if not any(isinstance(tableau, ButcherTableau) and tableau.implicit for tableau in self._tableaus()):
            raise InputError(f"`{type(self).__name__}.tableau` must be a `ButcherTableau` with an `a_diagonal`.")


class AbstractSDIRK(AbstractDIRK):
    """A diagonally implicit method whose diagonal entries are equal, so that its stages share one factorisation."""

    calculate_jacobian: ClassVar[CalculateJacobian] = CalculateJacobian.first_stage


class AbstractESDIRK(AbstractDIRK):
    """Like an `AbstractSDIRK`, but with an explicit first stage."""

    calculate_jacobian: ClassVar[CalculateJacobian] = CalculateJacobian.second_stage
