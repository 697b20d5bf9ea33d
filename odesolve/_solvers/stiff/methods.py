"""The stiff solvers that have no Butcher tableau: Rosenbrock methods, Radau5 and BDF."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import lineax as lx

from ..._core.checks import optional_count, require_function, require_instance
from ..._core.errors import InputError
from ..._core.overrides import keeps
from ..._core.types import PyTree, Scalar
from ..._linalg.lineax import is_iterative
from ..._terms.base import AbstractTerm
from ..._terms.equation import Equation
from ..._terms.lifting import structure_of
from ..base import AbstractAdaptiveSolver, AbstractImplicitSolver, AbstractSolver
from ..by_hand import bind_by_hand
from ..method import Accuracy, Method
from .base import PolynomialInterpolation
from .bdf import BDFMethod
from .by_hand import stiff_step
from .payoff import LARGEST_SMALL
from .radau import RadauMethod
from .relay import RelayMethod
from .rosenbrock import RosenbrockMethod, RosenbrockTableau

# Beyond this size, a factorisation in every step costs more than the further steps that `BDF` takes.
_LARGEST_ROSENBROCK = 20


class WithLinearAlgebra(eqx.Module):
    """The options of every built-in stiff solver.

    Args:
        linear_solver: Any Lineax solver, in place of the one that the size and sparsity suggest. An iterative one is
            given the matrix as a function.
        preconditioner: A function of `(t, y, args, gamma, v)` that is linear in `v` and approximates
            (M − gamma J)⁻¹ v. With it, no Jacobian is formed: linear systems are solved by GMRES.
    """

    linear_solver: lx.AbstractLinearSolver | None = eqx.field(default=None, kw_only=True)
    preconditioner: Callable[..., PyTree] | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        if self.linear_solver is not None:
            require_instance("linear_solver", self.linear_solver, lx.AbstractLinearSolver, "lineax.LU()")
        if self.preconditioner is not None:
            require_function("preconditioner", self.preconditioner, "t", "y", "args", "gamma", "v")
            if self.linear_solver is not None and not is_iterative(self.linear_solver):
                name = type(self.linear_solver).__name__
                raise InputError(f"A `preconditioner` needs an iterative `linear_solver` or none, but got `{name}`.")


class AbstractBuiltInStiff(AbstractAdaptiveSolver):
    """The public protocol, for a solver that is written as a `Method`."""

    term_structure: ClassVar[PyTree] = AbstractTerm

    @abc.abstractmethod
    def _built_in(self, equation: Equation, accuracy: Accuracy) -> Method: ...

    def _bind(self, equation: Equation, accuracy: Accuracy) -> Method:
        if keeps(self, AbstractBuiltInStiff, "init", "step"):
            return self._built_in(equation, accuracy)
        return super()._bind(equation, accuracy)

    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        equation, step, y = bind_by_hand(self, terms, t0, t1, y0, args, False)
        method = self._built_in(equation, Accuracy())
        return method.solver_state(step.t0, y, method.init(step, y, None)[0])

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: PyTree, made_jump: Scalar
    ) -> tuple[PyTree, PyTree, dict[str, PyTree], PyTree, Any]:
        return stiff_step(self, terms, t0, t1, y0, args, solver_state, made_jump)

    def func(self, terms: PyTree, t0: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        return terms.vf(t0, y0, args)


def is_stiff(solver: AbstractSolver) -> bool:
    """It is asked on every call, and `isinstance` of a solver is slow."""
    kinds = type(solver).__mro__
    return AbstractBuiltInStiff in kinds or AbstractImplicitSolver in kinds


class _AbstractPolynomial(AbstractBuiltInStiff, WithLinearAlgebra):
    interpolation_cls: ClassVar[Callable[..., Any]] = PolynomialInterpolation

    def _takes_mass_matrix(self) -> bool:
        return True


class _AbstractRosenbrock(_AbstractPolynomial):
    _method: eqx.AbstractClassVar[RosenbrockTableau]

    def order(self, terms: PyTree) -> int:
        return self._method.order

    def error_order(self, terms: PyTree) -> int:
        return self._method.error_order

    def _built_in(self, equation: Equation, accuracy: Accuracy) -> Method:
        return RosenbrockMethod(self, self._method, equation, accuracy)


class Rosenbrock23(_AbstractRosenbrock):
    """An L-stable Rosenbrock method of order 2, with 3 stages and dense output of order 2.

    Choose it for a small stiff system at tolerances of 1e-3 and looser. It takes no mass matrix.
    """

    _method = RosenbrockTableau.load("rosenbrock23")

    def _takes_mass_matrix(self) -> bool:
        return False  # Its error estimate loses an order on a DAE.


class Rodas4(_AbstractRosenbrock):
    """An L-stable Rosenbrock method of order 4, with 6 stages and dense output of order 3.

    Choose it for a small stiff system or DAE at tolerances around 1e-4.
    """

    _method = RosenbrockTableau.load("rodas4")


class Rodas4P(_AbstractRosenbrock):
    """Like `Rodas4`, but it keeps its order on parabolic equations with time-dependent forcing. Choose it for those."""

    _method = RosenbrockTableau.load("rodas4p")


class Rodas5P(_AbstractRosenbrock):
    """An L-stable Rosenbrock method of order 5, with 8 stages and dense output of order 4.

    Choose it first for a stiff system or DAE of up to about 20 states. Each step takes a Jacobian and a
    factorisation, and no iteration. Like every stiff solver, it takes `linear_solver` and `preconditioner`.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import ODETerm, PIDController, Rodas5P, diffeqsolve
        >>> term = ODETerm(lambda t, y, args: -1e6 * (y - jnp.cos(t)))
        >>> solution = diffeqsolve(term, Rodas5P(), 0, 1, None, 0.0, stepsize_controller=PIDController(1e-4, 1e-4))
        >>> round(float(solution.ys[0]), 3)
        0.54
    """

    _method = RosenbrockTableau.load("rodas5p")


class BySize(Rodas5P):
    """`Rodas5P` for a small system, a relay of both for a middling one, and `BDF` for a large one.

    That takes GMRES if the Jacobian is too large to factorise. A small DAE that is lifted gets `Radau5`, since
    Rosenbrock methods lose two orders on its further unknowns.
    """

    _follows_growth: ClassVar[bool] = True

    def _built_in(self, equation: Equation, accuracy: Accuracy) -> Method:
        size = equation.layout.size
        if size > LARGEST_SMALL and accuracy.tolerances is not None:
            return BDFMethod(BDF(), equation, accuracy, is_free=True)
        if (structure := structure_of(equation.terms)) is not None and size > structure.size:
            return RadauMethod(self, equation, accuracy)
        rosenbrock = RosenbrockMethod(self, self._method, equation, accuracy)
        if size <= _LARGEST_ROSENBROCK or accuracy.tolerances is None or not accuracy.allows_relay:
            return rosenbrock
        return RelayMethod(BDF(), equation, accuracy, rosenbrock)


class Radau5(_AbstractPolynomial):
    """The L-stable Radau IIA collocation method of order 5, with dense output of order 3.

    Choose it for tight tolerances, for hard DAEs, or when the Jacobian is only approximate. Its error estimate is of
    order 3, so the solution is usually much more accurate than the tolerances.
    """

    def order(self, terms: PyTree) -> int:
        return 5

    def error_order(self, terms: PyTree) -> int:
        return 4

    def _built_in(self, equation: Equation, accuracy: Accuracy) -> Method:
        return RadauMethod(self, equation, accuracy)


class BDF(_AbstractPolynomial):
    """Backward differentiation formulas in NDF form, which choose their own order from 1 to `max_order`.

    Choose it for large systems or a costly field: a step takes one or two evaluations, and seldom a factorisation.
    It starts again at order 1 after each jump, and sizes its steps by its own rule, not by the controller's gains.

    Args:
        max_order: At most 5. Orders above 2 are unstable for stiff oscillations with little damping.
    """

    max_order: int = 5

    def __check_init__(self) -> None:
        if self.max_order is None or optional_count("max_order", self.max_order, 1) > 5:  # type: ignore[operator]
            raise InputError(f"`max_order` must be from 1 to 5, but got {self.max_order}.")

    def order(self, terms: PyTree) -> int:
        return self.max_order

    def error_order(self, terms: PyTree) -> int:
        """That of the first step."""
        return 2

    def _built_in(self, equation: Equation, accuracy: Accuracy) -> Method:
        return BDFMethod(self, equation, accuracy)
