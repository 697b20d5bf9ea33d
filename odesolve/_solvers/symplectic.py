"""Symplectic methods for a state `(q, p)` and a pair of terms, dq = v(t, p) dt and dp = F(t, q) dt."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.errors import InputError
from .._core.overrides import keeps
from .._core.results import RESULTS
from .._core.trees import as_inexact, cast, scale
from .._core.types import Packed, PyTree, Scalar
from .._paths.local import ThirdOrderHermitePolynomialInterpolation
from .._paths.path import as_time
from .._terms.base import AbstractTerm
from .._terms.equation import Equation
from .._tracing.flow import branch, fold
from .adapter import PublicDense, SolverAdapter
from .method import EVALUATIONS, Accuracy, Interval, Method, Trial
from .simple import AbstractSimpleSolver, Stepped, combined, moved, stepped
from .tableau import numbers, read_method


class _AbstractSeparable(AbstractSimpleSolver):
    term_structure: ClassVar[PyTree] = (AbstractTerm, AbstractTerm)

    def _split(self, y: PyTree) -> tuple[PyTree, PyTree]:
        if not (isinstance(y, tuple | list) and len(y) == 2):
            came = jax.tree.map(jnp.shape, y)
            raise InputError(f"`{type(self).__name__}` needs `y0` to be a pair `(q, p)`, but it has shape {came}.")
        return y[0], y[1]

    def func(self, terms: PyTree, t0: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        q, p = self._split(y0)
        return _paired(y0, terms[0].vf(t0, p, args), terms[1].vf(t0, q, args))


def _paired(like: PyTree, q: PyTree, p: PyTree) -> PyTree:
    return jax.tree.structure(like, is_leaf=lambda x: x is not like).unflatten([q, p])


class SemiImplicitEuler(_AbstractSeparable):
    """Symplectic Euler: order 1. The first term moves `y[0]` given `y[1]`; then the second moves `y[1]` given `y[0]`.

    `Verlet` costs the same and has order 2.
    """

    def order(self, terms: PyTree) -> int:
        return 1

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: None, made_jump: Scalar
    ) -> Stepped:
        (velocity, force), (q, p) = terms, self._split(y0)
        q = moved(q, (1, velocity.vf_prod(t0, p, args, velocity.contr(t0, t1))))
        p = moved(p, (1, force.vf_prod(t0, q, args, force.contr(t0, t1))))
        return stepped(y0, _paired(y0, q, p))


class _AbstractComposition(_AbstractSeparable):
    """Verlet steps of the sizes `weights`, with neighbouring kicks merged. Its state is the last force."""

    interpolation_cls: ClassVar[Callable[..., Any]] = ThirdOrderHermitePolynomialInterpolation
    _method: eqx.AbstractClassVar[dict[str, Any]]

    def order(self, terms: PyTree) -> int:
        return self._method["order"]

    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        return terms[1].vf(t0, self._split(y0)[0], args)

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: PyTree, made_jump: Scalar
    ) -> Stepped:
        (velocity, force), (q0, p0) = terms, jax.tree.map(as_inexact, self._split(y0))
        t0, t1, of_q, of_p = as_time(t0), as_time(t1), velocity.contr(t0, t1), force.contr(t0, t1)
        first = branch(made_jump, lambda: force.vf(t0, q0, args), lambda: solver_state)
        weights, kicks = numbers(self._method["weights"]), numbers(self._method["kick"])

        def plus(y: PyTree, weight: Scalar, change: PyTree) -> PyTree:
            return jax.tree.map(lambda y, x: y + scale(weight, x), y, combined(y, (1, change)))

        def drift_and_kick(carry: PyTree, row: PyTree) -> PyTree:
            (q, p, _), (weight, kick, reached, is_last) = carry, row
            t = jnp.where(is_last, t1, t0 + reached * (t1 - t0))
            q = plus(q, weight, velocity.vf_prod(t - weight / 2 * (t1 - t0), p, args, of_q))
            pull = force.vf(t, q, args)
            return q, plus(p, kick, force.prod(pull, of_p)), pull

        rows = [x.astype(t0.dtype) for x in (weights, kicks[1:], np.cumsum(weights))]
        rows.append(np.arange(len(weights)) == len(weights) - 1)
        start = q0, plus(p0, kicks[0], force.prod(first, of_p)), first
        q, p, last = (
            fold(drift_and_kick, start, rows) if len(weights) > 1 else drift_and_kick(start, [x[0] for x in rows])
        )
        y1 = _paired(y0, q, p)
        k0, k1 = (
            _paired(y0, velocity.vf_prod(t, momentum, args, of_q), force.prod(pull, of_p))
            for t, momentum, pull in ((t0, p0, first), (t1, p, last))
        )
        return y1, None, {"y0": y0, "y1": y1, "k0": k0, "k1": k1}, last, RESULTS.successful

    def _bind(self, equation: Equation, accuracy: Accuracy) -> Method:
        if keeps(self, _AbstractComposition, "init", "step", "interpolation_cls"):
            return _CompositionMethod(self, equation)
        return super()._bind(equation, accuracy)


class _CompositionMethod(SolverAdapter):
    def __init__(self, solver: Any, equation: Equation) -> None:
        super().__init__(solver, equation)
        if solver.order(None) > 4:
            self.dense = _PartialStep(equation, solver)

    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: PyTree) -> Trial:
        forces = len(self.solver._method["weights"]) + cast(step.after_jump, int)
        return super().attempt(step, y0, memory, cache)._replace(work={EVALUATIONS: forces})


class _PartialStep(PublicDense):
    """Where a cubic would lose the method's order, a part of the step is taken again."""

    def __init__(self, equation: Equation, solver: Any) -> None:
        super().__init__(equation, solver.interpolation_cls)
        self.solver = solver

    def evaluate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        equation, y0 = self.equation, self.equation.layout.unpack(interpolant[0])
        force = self.solver.init(equation.terms, step.t0, t, y0, equation.args)
        return equation.layout.pack(self.solver.step(equation.terms, step.t0, t, y0, equation.args, force, False)[0])


class Verlet(_AbstractComposition):
    """Velocity Verlet: symplectic, of order 2, with one force a step and no error estimate.

    Choose a symplectic method for a separable Hamiltonian over a long time: with constant steps, its energy does not
    drift. `terms` is the pair `(velocity, force)`, whose fields take `p` and `q`, and `y0` is `(q, p)`.

    Example:
        >>> from odesolve import ODETerm, Verlet, diffeqsolve
        >>> terms = ODETerm(lambda t, p, args: p), ODETerm(lambda t, q, args: -q)
        >>> q, p = diffeqsolve(terms, Verlet(), 0, 100, 0.05, (1.0, 0.0)).ys
        >>> round(float(q[0] ** 2 + p[0] ** 2), 2)
        1.0
    """

    _method = read_method("verlet")


class Yoshida4(_AbstractComposition):
    """Like `Verlet`, of order 4 with three forces a step. Choose it for errors of about 1e-4 to 1e-6."""

    _method = read_method("yoshida4")


class Yoshida6(_AbstractComposition):
    """Like `Verlet`, of order 6 with seven forces a step. Choose it for errors of about 1e-6 to 1e-8."""

    _method = read_method("yoshida6")


class KahanLi8(_AbstractComposition):
    """Like `Verlet`, of order 8 with 17 forces a step. Choose it for smaller errors, as in celestial mechanics."""

    _method = read_method("kahanli8")
