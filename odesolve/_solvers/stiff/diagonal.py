"""Diagonally implicit Runge–Kutta methods, alone or as the implicit part of an additive method."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
from jax import Array

from ..._core.errors import InputError
from ..._core.results import RESULTS, SUCCESS, code_of, first_code
from ..._core.trees import cast, read_row, scale, select, stop_gradient, with_tangent_of, write_row
from ..._core.types import Packed, PyTree, Scalar
from ..._linalg.choice import LinearAlgebra
from ..._linalg.newton import Policy, Reuse, Tally, newton, refresh
from ..._terms.base import MultiTerm
from ..._terms.equation import Equation
from ..._terms.flat import Flat
from ..._terms.linearise import flat_field
from ..._tracing.flow import fold, when
from ..adapter import PublicDense
from ..method import Accuracy, Interval, Trial, Work
from ..root_finder import FromController, VeryChord, with_tolerances
from ..tableau import ButcherTableau, MultiButcherTableau
from .base import Cache, mix, node_times
from .iterating import NEGLIGIBLE, IteratingMethod, ReusedFactors, Stage

Field = Callable[[Array, Array], Array]
# (the stage's index, its equation, a guess, a state) to its root and the next state.
SolveStage = Callable[[Scalar, Stage, Array, Any], tuple[Array, Any]]


class _Progress(NamedTuple):
    code: Scalar  # Of the first stage that failed.
    latest: Array
    reuse: Reuse
    tally: Tally


def _square(rows: Sequence[np.ndarray]) -> np.ndarray:
    size = len(rows) + 1
    return np.array([np.pad(row, (0, size - len(row))) for row in (np.zeros(0), *rows)])


def _estimate_grows_with_stiffness(tableau: ButcherTableau) -> bool:
    """Such an estimate is filtered through (I − γhJ)⁻¹. Filtering a bounded one would hide errors that are real."""
    z, a = -1e6, _square(tableau.a_lower) + np.diag(tableau.a_diagonal)  # type: ignore[arg-type]
    return abs(z * np.asarray(tableau.b_error) @ np.linalg.solve(np.eye(len(a)) - z * a, np.ones(len(a)))) > 1e3


def _algebra(solver: Any) -> LinearAlgebra:
    """The solver's own `linear_solver`, or else one that its root finder was given."""
    chosen = getattr(solver, "linear_solver", None)
    inherited = getattr(getattr(solver, "root_finder", None), "linear_solver", None)
    if chosen is None and not isinstance(inherited, lx.AutoLinearSolver):
        chosen = inherited
    return LinearAlgebra(chosen, getattr(solver, "preconditioner", None))


def _finder_code(result: Any) -> Array:
    """A root finder's `nonfinite_input` is about its linear system, where that of a solve is about `y0`."""
    return jnp.where(result == optx.RESULTS.nonfinite_input, code_of(RESULTS.nonfinite), code_of(result))


def _in_state(stage: Stage) -> Callable[[Array, None], Array]:
    """A stage's residual as a function of its state, to which a root finder's relative tolerance applies."""
    gamma = jnp.where(stage.gamma == 0, 1, stage.gamma)
    return lambda y, _: gamma * stage.residual((y - stage.base) / gamma)


def _weighted(weights: Sequence[Any], stages: list[Array]) -> Array:
    return sum(map(mix, weights, stages))  # type: ignore[return-value]


class _StageDense(PublicDense):
    def __init__(self, equation: Equation, flat: Flat, solver: Any, tableau: Any) -> None:
        super().__init__(equation, solver.interpolation_cls)
        self.flat, self.is_additive = flat, isinstance(tableau, MultiButcherTableau)
        self.weights = [part.b_sol for part in (tableau.tableaus if self.is_additive else [tableau])]

    def end(self, step: Interval, y0: Packed, stages: PyTree) -> Packed:
        return self.flat.unravel(self.flat.ravel(y0) + _weighted(self.weights, stages))

    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        k, unpack = tuple(map(self.flat.unravel_rows, stages)), self.equation.layout.unpack
        return {"y0": unpack(y0), "y1": unpack(y1), "k": k if self.is_additive else k[0]}


class _LineDense(_StageDense):
    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        return {"y0": self.equation.layout.unpack(y0), "y1": self.equation.layout.unpack(y1)}


class DiagonalMethod(IteratingMethod):
    """Its stages are a stack of increments h·k for each tableau. It carries the last slope, if that can be reused."""

    def __init__(
        self, solver: Any, tableau: ButcherTableau | MultiButcherTableau, equation: Equation, accuracy: Accuracy
    ) -> None:
        self.solver, self.is_additive = solver, isinstance(tableau, MultiButcherTableau)
        self.tableaus = tableau.tableaus if isinstance(tableau, MultiButcherTableau) else (tableau,)
        if self.is_additive and not (
            type(equation.terms) is MultiTerm and len(equation.terms.terms) == len(self.tableaus)
        ):
            raise InputError(f"`{type(solver).__name__}` needs a `MultiTerm` of {len(self.tableaus)} terms.")
        self.parts = [equation.summand(i) for i in range(len(self.tableaus))] if self.is_additive else [equation]
        self.implicit = next((i for i, part in enumerate(self.tableaus) if part.implicit), -1)
        if self.implicit < 0 or not hasattr(solver, "root_finder"):
            raise InputError(f"`{type(solver).__name__}` must have an implicit tableau and a `root_finder`.")
        super().__init__(equation, accuracy, _algebra(solver), self.parts[self.implicit])
        self.tableau, self.dense = self.tableaus[self.implicit], _StageDense(equation, self.flat, solver, tableau)
        self._fields = [None if i == self.implicit else flat_field(x, self.flat)[0] for i, x in enumerate(self.parts)]
        self.error_order = solver.error_order(equation.terms)
        self.finder = solver.root_finder
        self.reuses_slope = self.tableau.fsal and equation.has_field and not self.is_additive
        self._first_is_explicit = self.tableau.a_diagonal[0] == 0  # type: ignore[index]

    def _finder_has_tolerances(self) -> bool:
        return not all(isinstance(getattr(self.finder, name), FromController) for name in ("rtol", "atol", "norm"))

    def constant_step_noise(self) -> Scalar:
        """Rounding does not grow with the root finder's own tolerances."""
        most = super().constant_step_noise()
        if not self._finder_has_tolerances():
            return most
        finder = with_tolerances(self.finder, self.accuracy, self.equation)
        return jnp.clip(self.flat.eps**0.5 / jnp.max(jnp.maximum(finder.rtol, finder.atol)), NEGLIGIBLE, most)

    def newton_size(self, v: Array, y0: Array, y1: Array) -> Scalar:
        """By the root finder's own tolerances, where it has any."""
        if not self._finder_has_tolerances():
            return self.size(v, y0, y1)
        finder = with_tolerances(self.finder, self.accuracy, self.equation)
        scale = cast(finder.atol, v.dtype) + cast(finder.rtol, v.dtype) * jnp.maximum(abs(y0), abs(y1))
        return finder.norm(self.flat.unravel_tree(jnp.where(v == 0, 0, v / scale)))

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        t, y = stop_gradient((first.t0, self.flat.ravel(y0)))
        slope = self.system.frozen()(t, y) if self.reuses_slope else None
        return None, self.first_cache(t, y, slope), self.work(int(self.reuses_slope))

    def _fields_over(self, step: Interval) -> list[Any]:
        """Each part's field. One that is not an ODE's gets the control's mean rate over the step."""
        h = cast(self.length(step), step.t0.dtype)
        end = jnp.where(step.t1 == step.t0, step.t0 + h, step.t1)

        def field(part: Equation, function: Any) -> Field:
            control = None
            if not part.has_field:
                control = jax.tree.map(lambda x: scale(1 / h, jnp.asarray(x)), part.terms.contr(step.t0, end))
            return self.system.replace(control=control) if function is None else lambda t, y: function(control, t, y)

        return list(map(field, self.parts, self._fields))

    def increment(self, step: Interval, t: Scalar, y: Array) -> Array:
        return self.length(step) * sum(field(t, y) for field in self._fields_over(step))

    def _take(self, step: Interval, y0: Array, first: Array | None, solve: SolveStage, state: Any) -> tuple[Trial, Any]:
        """`first` is the implicit tableau's first increment, if it is explicit."""
        h, fields, own, size = self.length(step), self._fields_over(step), self.implicit, self.tableau.num_stages
        times = [node_times(step, np.array([tableau.c1, *tableau.c])) for tableau in self.tableaus]

        def written(stages: list[Array], i: Scalar, ts: list[Array], y: Array, k: Array) -> list[Array]:
            increments = [k if part == own else h * fields[part](t, y) for part, t in enumerate(ts)]
            return write_row(stages, i, increments)

        def next_stage(carry: tuple[list[Array], Any], row: Any) -> tuple[list[Array], Any]:
            (stages, state), (i, ts, weights, gamma, predictor) = carry, row
            stage = Stage(fields[own], ts[own], y0 + _weighted(weights, stages), 0.0, h, gamma)
            guess = mix(predictor, stages[own])
            k, state = solve(i, stage, guess, state)
            return written(stages, i, ts, stage.state(k), k), state

        stages = [jnp.zeros((size, len(y0)), y0.dtype)] * len(fields)
        if first is not None:
            stages = written(stages, 0, [t[0] for t in times], y0, first)
        predictor = np.eye(size, k=-1) if self.tableau.a_predictor is None else _square(self.tableau.a_predictor)
        weights = [_square(tableau.a_lower) for tableau in self.tableaus], self.tableau.a_diagonal, predictor
        rows = np.arange(size, dtype=np.int32), times, *jax.tree.map(lambda x: np.asarray(x, y0.dtype), weights)
        stages, state = fold(next_stage, (stages, state), jax.tree.map(lambda x: x[first is not None :], rows))
        y1, estimate = y0 + _weighted([x.b_sol for x in self.tableaus], stages), [x.b_error for x in self.tableaus]
        error = None if any(x is None for x in estimate) else self.flat.unravel(_weighted(estimate, stages))
        return Trial(self.flat.unravel(y1), None, stages, error), state

    def _first_increment(self, step: Interval, y0: Array) -> Array | None:
        if not self._first_is_explicit:
            return None
        t = node_times(step, np.array(self.tableau.c1))
        return self.length(step) * self._fields_over(step)[self.implicit](t, y0)

    def _chord_state(self, stage: Stage, y: Array) -> PyTree:
        """What the `init` of a subclass of `VeryChord` makes of a stage's equation, at a state known to be good.

        A Jacobian from a wild guess can be so large that every correction is tiny, and the iteration seems to converge.
        """
        finder, residual = with_tolerances(self.finder, self.accuracy, self.equation), _in_state(stage)
        like = jax.ShapeDtypeStruct(y.shape, y.dtype)
        return finder.init(lambda y, args: (residual(y, args), None), y, None, {}, like, None, frozenset())

    def _shared_chord_state(self, step: Interval, y0: Array) -> PyTree:
        """One for all stages, if they have one γ and a step that it fails can be shortened. Otherwise `None`."""
        diagonal, first = np.asarray(self.tableau.a_diagonal), int(self._first_is_explicit)
        if not (isinstance(self.finder, VeryChord) and self.is_adaptive and len(set(diagonal[first:])) == 1):
            return None
        t = node_times(step, np.array([self.tableau.c1, *self.tableau.c]))[first]
        field, gamma = self._fields_over(step)[self.implicit], cast(diagonal[first], y0.dtype)
        return self._chord_state(Stage(field, t, y0, 0.0, self.length(step), gamma), y0)

    def _solve_stage(
        self,
        y0: Array,
        policy: Policy | None,
        floor: Scalar,
        shared: PyTree,
        stage: Stage,
        guess: Array,
        progress: _Progress,
    ) -> Any:
        """By the built-in iteration if there is a `policy`, and otherwise by the root finder's own methods."""
        code, latest, reuse, tally = progress
        equations, steps = self.equations(stage, y0, latest), self.solver.root_find_max_steps
        if policy is not None:
            root, outcome, reuse, tally = newton(equations, policy, guess, floor, reuse, tally, code == SUCCESS)
            return root, _Progress(first_code(code, outcome), stage.state(root), reuse, tally)
        finder = with_tolerances(self.finder, self.accuracy, self.equation)
        gamma, options = jnp.where(stage.gamma == 0, 1, stage.gamma), {}
        if isinstance(finder, VeryChord):
            options["init_state"] = self._chord_state(stage, latest) if shared is None else shared
        found: Any = optx.root_find(
            _in_state(stage), finder, stage.base + gamma * guess, options=options, max_steps=steps, throw=False
        )
        root = (found.value - stage.base) / gamma
        reuse, tally = refresh(equations, 0.3, root, reuse, tally)  # For the filter of the error.
        tally = tally._replace(iterations=tally.iterations + cast(found.stats["num_steps"], np.int32))
        return root, _Progress(first_code(code, _finder_code(found.result)), stage.state(root), reuse, tally)

    def solved(self, step: Interval, y0: Packed, memory: PyTree, old: Cache) -> Trial:
        y, h, cache = self.flat.ravel(y0), self.length(step), self.resumed(step, old)
        evaluations: Scalar = self.defect_evaluations
        if self.reuses_slope:
            first: Array | None = h * when(step.after_jump, lambda _: self.system(step.t0, y), cache.carried)
            evaluations += cast(step.after_jump, np.int32)
        else:
            first, evaluations = self._first_increment(step, y), evaluations + int(self._first_is_explicit)
        policy, iterations = None, self.solver.root_find_max_steps or 10
        if type(self.finder) is VeryChord:
            policy = self.policy(cache, self.finder.kappa, iterations, 2, 2 * self.tableau.num_stages)
        shared = self._shared_chord_state(step, y) if policy is None else None
        floor, start = self.rounding(y), _Progress(jnp.asarray(SUCCESS), y, cache.reuse, Tally())

        def solve(_: Scalar, stage: Stage, guess: Array, progress: _Progress) -> Any:
            guess = select(self.trusts_predictor(step, cache), guess, stage.reaching(y))
            return self._solve_stage(y, policy, floor, shared, stage, guess, progress)

        trial, (code, _, reuse, tally) = self._take(step, y, first, solve, start)
        own, work = trial.stages[self.implicit], self.work(evaluations + tally.iterations, tally)
        new = Cache(reuse, h, cache.failures, own[-1] / h if self.reuses_slope else None)
        return self.concluded(self.attempted(trial, self._error(step, y0, trial, new), new, work), code, own)

    def filtered(self, error: Packed, attempt: Trial) -> Packed:
        if self.is_additive or not _estimate_grows_with_stiffness(self.tableau):
            return error
        factors = attempt.cache.reuse.factors
        return self.flat.unravel(self.system.solve(factors, self.flat.ravel(error), self.effort(0.01)))

    def _error(self, step: Interval, y0: Packed, trial: Trial, cache: Cache) -> Array | None:
        if trial.error is None:
            return None

        def solve(v: Array) -> Array:
            return self.system.solve(cache.reuse.factors, v, self.effort(0.01))

        error = self.flat.ravel(self.filtered(trial.error, trial._replace(cache=cache)))
        return self.with_dense_error(error, step, y0, trial.stages, solve, cache.reuse.tau / self.length(step))

    def linearised_at(self, step: Interval, y0: Array, memory: PyTree, choice: Array) -> tuple[Array, Array, Array]:
        gamma = float(self.tableau.a_diagonal[-1])  # type: ignore[index]
        return step.t0 + 0.5 * step.length, y0 + 0.5 * mix(self.tableau.b_sol, choice), gamma * self.length(step)

    def replay_reusing(
        self, step: Interval, y0: Packed, memory: PyTree, choice: Array, reused: ReusedFactors | None
    ) -> Trial:
        def recorded(i: Scalar, stage: Stage, *_: Any) -> tuple[Array, None]:
            return stage.differentiable(read_row(choice, i), reused), None

        y = self.flat.ravel(y0)
        first = self._first_increment(step, y)
        return self._take(step, y, None if first is None else with_tangent_of(first, choice[0]), recorded, None)[0]

    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        if not self.reuses_slope:
            return None
        return jnp.array(False), self.equation.layout.unpack(self.equation.field(t, y))


class BackwardEulerMethod(DiagonalMethod):
    """Its explicit first stage serves the error estimate alone, and its dense output needs no stages."""

    def __init__(self, solver: Any, equation: Equation, accuracy: Accuracy) -> None:
        super().__init__(solver, _BACKWARD_EULER, equation, accuracy)
        self.dense = _LineDense(equation, self.flat, solver, _BACKWARD_EULER)

    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> None:
        return None


_BACKWARD_EULER = ButcherTableau(np.ones(1), np.array([0, 1]), np.array([-0.5, 0.5]), (np.zeros(1),), np.array([0, 1]))
