"""Stochastic Runge–Kutta methods, which use the Lévy areas of the noise as well as its increment."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax

from ..._core.errors import InputError
from ..._core.trees import as_inexact
from ..._core.types import PyTree, Scalar
from ..._paths.levy import AbstractBrownianIncrement, AbstractSpaceTimeLevyArea, AbstractSpaceTimeTimeLevyArea
from ..._paths.path import as_time
from ..._terms.base import AbstractTerm
from ..base import AbstractAdaptiveSolver, AbstractStratonovichSolver
from ..method import Interval
from ..simple import Stepped, combined, moved, stepped
from ..stages import node_time
from .parts import AbstractSplitSolver, reads_state
from .tableau import StochasticButcherTableau, load_stochastic

Pairs = list[tuple[float, PyTree]]


def _is_used(part: Any, stage: int) -> bool:
    """Whether a later stage, the solution or the error gives this stage any weight."""
    rows = [*part.a[stage:], part.b_sol, *([] if part.b_error is None else [part.b_error])]
    return any(row[stage] != 0 for row in rows)


def _pairs(weights: Any, changes: list[PyTree]) -> Pairs:
    return [] if weights is None else list(zip(weights, changes, strict=True))


class AbstractSRK(AbstractSplitSolver):
    """A method for `MultiTerm(drift, diffusion)` that a `StochasticButcherTableau` defines.

    A subclass sets `tableau`, and defines `order` and `strong_order`. `scan_kind` has no effect.
    """

    scan_kind: Literal["lax", "checkpointed"] | None = None
    tableau: eqx.AbstractClassVar[StochasticButcherTableau]
    term_compatible_contr_kwargs: ClassVar[PyTree] = ({}, {"use_levy": True})

    @property
    def minimal_levy_area(self) -> type:
        """The least that the Brownian motion must give."""
        kinds = AbstractBrownianIncrement, AbstractSpaceTimeLevyArea, AbstractSpaceTimeTimeLevyArea
        return kinds[len(self._noise_coefficients()) - 1]

    def _noise_coefficients(self) -> dict[str, Any]:
        parts = {"W": self.tableau.coeffs_w, "H": self.tableau.coeffs_hh, "K": self.tableau.coeffs_kk}
        return {name: part for name, part in parts.items() if part is not None}

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: None, made_jump: Scalar
    ) -> Stepped:
        drift, diffusion, h = self._parts(terms, t0, t1)
        area = self._levy_area(diffusion, t0, t1, self.minimal_levy_area)
        tableau, y0, step = self.tableau, jax.tree.map(as_inexact, y0), Interval(as_time(t0), as_time(t1), False)
        kind = _AdditiveNoise if tableau.is_additive_noise() else _GeneralNoise
        if kind is _AdditiveNoise and reads_state(diffusion, t0, y0, args):
            raise InputError(
                f"`{type(self).__name__}` needs additive noise, but the diffusion depends on `y`. For a Stratonovich "
                "SDE use `GeneralShARK`, `SlowRK` or `SPaRK`, and for an Itô one `ItoMilstein`."
            )
        noise, drifts = kind(self._noise_coefficients(), diffusion, area, step, y0, args), []  # type: ignore[var-annotated]
        rows: list[Any] = [[], *tableau.a]
        for stage, (node, row) in enumerate(zip([0, *tableau.c], rows, strict=True)):
            t, y = node_time(step, node), moved(y0, *_pairs(row, drifts), *noise.before(stage))
            drifts.append(drift.vf_prod(t, y, args, h) if _is_used(tableau, stage) else None)
            noise.visit(stage, t, y)
        error = None if tableau.b_error is None else combined(y0, *_pairs(tableau.b_error, drifts), *noise.error())
        return stepped(y0, moved(y0, *_pairs(tableau.b_sol, drifts), *noise.total()), error)


class _Noise:
    """The diffusion's share of one step, as weighted changes of the state."""

    def __init__(
        self, parts: dict[str, Any], diffusion: AbstractTerm, area: Any, step: Interval, y0: PyTree, args: PyTree
    ) -> None:
        self.parts, self.diffusion, self.area, self.step, self.y0, self.args = parts, diffusion, area, step, y0, args
        self.kicks: dict[str, list[PyTree]] = {name: [] for name in parts}

    def products(self, t: Scalar, y: PyTree, names: Sequence[str]) -> dict[str, PyTree]:
        """The field is evaluated once for all of them, unless the term says that products are cheaper."""
        controls = {name: getattr(self.area, name) for name in names}
        if len(names) < 2 or self.diffusion.is_vf_expensive(self.step.t0, self.step.t1, y, self.args):
            return {name: self.diffusion.vf_prod(t, y, self.args, x) for name, x in controls.items()}
        field = self.diffusion.vf(t, y, self.args)
        return {name: self.diffusion.prod(field, x) for name, x in controls.items()}


class _GeneralNoise(_Noise):
    def before(self, stage: int) -> Pairs:
        return [x for name, part in self.parts.items() for x in _pairs([[], *part.a][stage], self.kicks[name])]

    def visit(self, stage: int, t: Scalar, y: PyTree) -> None:
        found = self.products(t, y, [name for name, part in self.parts.items() if _is_used(part, stage)])
        for name, kicks in self.kicks.items():
            kicks.append(found.get(name))

    def total(self) -> Pairs:
        return [x for name, part in self.parts.items() for x in _pairs(part.b_sol, self.kicks[name])]

    def error(self) -> Pairs:
        return [x for name, part in self.parts.items() for x in _pairs(part.b_error, self.kicks[name])]


class _AdditiveNoise(_Noise):
    """The diffusion is taken to be linear in time across the step."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.first = self.products(self.step.t0, self.y0, list(self.parts))

    def before(self, stage: int) -> Pairs:
        return [(part.a[stage], self.first[name]) for name, part in self.parts.items()]

    def visit(self, stage: int, t: Scalar, y: PyTree) -> None:
        pass

    def total(self) -> Pairs:
        """∫ u dW = W/2 − H weighs the change of the diffusion."""
        weights = {name: weight for name, weight in (("W", 0.5), ("H", -1.0)) if name in self.parts}
        last = self.products(self.step.t1, self.y0, list(weights))
        ramp = [
            (weight, combined(self.y0, (1, last[name]), (-1, self.first[name]))) for name, weight in weights.items()
        ]
        return [(part.b_sol, self.first[name]) for name, part in self.parts.items()] + ramp

    def error(self) -> Pairs:
        return []


class _AbstractBuiltIn(AbstractSRK, AbstractStratonovichSolver):
    _orders: eqx.AbstractClassVar[tuple[int, float]]

    def order(self, terms: PyTree) -> int:
        return self._orders[0]

    def strong_order(self, terms: PyTree) -> float:
        return self._orders[1]


class SEA(_AbstractBuiltIn):
    """Shifted Euler for additive noise: strong order 1, with one drift a step and a smaller error than `Euler`'s.

    Like the other stochastic Runge–Kutta methods, it needs `levy_area=SpaceTimeLevyArea`.
    """

    tableau, _orders = load_stochastic("sea"), (1, 1)


class SRA1(_AbstractBuiltIn):
    """Rößler's method for additive noise: strong order 1.5, two drifts a step, and an error estimate.

    `ShARK` costs the same and is a little more accurate.
    """

    tableau, _orders = load_stochastic("sra1"), (2, 1.5)


class ShARK(_AbstractBuiltIn):
    """For additive noise: strong order 1.5, two drifts a step, and an error estimate. The first to try on such noise.

    Example:
        >>> import jax
        >>> import odesolve as ode
        >>> path = ode.VirtualBrownianTree(0, 1, 1e-2, (), jax.random.key(0), ode.SpaceTimeLevyArea)
        >>> terms = ode.MultiTerm(ode.ODETerm(lambda t, y, args: 2.0), ode.ControlTerm(lambda t, y, args: 1.0, path))
        >>> round(float(ode.diffeqsolve(terms, ode.ShARK(), 0, 1, 0.1, 0.0).ys[0] - path.evaluate(1)), 4)
        2.0
    """

    tableau, _orders = load_stochastic("shark"), (2, 1.5)


class GeneralShARK(_AbstractBuiltIn):
    """For any Stratonovich SDE: strong order 0.5, or 1 for commutative noise and 1.5 for additive noise.

    It takes two drifts and three diffusions a step. Choose it for constant steps on noise that does not commute.
    """

    tableau, _orders = load_stochastic("generalshark"), (2, 0.5)


class SlowRK(_AbstractBuiltIn):
    """For a Stratonovich SDE with commutative noise: strong order 1.5, and 0.5 on other noise.

    It takes two drifts and five diffusions a step. Choose it for accurate paths with scalar or diagonal noise.
    """

    tableau, _orders = load_stochastic("slowrk"), (2, 1.5)


class SPaRK(_AbstractBuiltIn, AbstractAdaptiveSolver):
    """Like `GeneralShARK`, with three drifts a step and an error estimate. Choose it for adaptive steps."""

    tableau, _orders = load_stochastic("spark"), (2, 0.5)
