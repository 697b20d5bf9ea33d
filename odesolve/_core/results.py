"""How a solve ended."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import Array

from .types import Scalar

with warnings.catch_warnings():
    # Equinox warns when a subclass rewords an inherited message, as this one does for five.
    warnings.filterwarnings("ignore", "Enumeration has duplicate incompatible values")

    class RESULTS(optx.RESULTS):
        """The outcome of a solve: compare with `==`, and read its text with `RESULTS[result]`.

        `Solution.message` adds the time at which the solve stopped.
        """

        max_steps_reached = "The maximum number of solver steps was reached. Try increasing `max_steps`."
        nonfinite_input = "`y0` holds NaN or infinity. Start from a finite state."
        nonfinite = (
            "A step gave non-finite values (NaN or infinity): the solution blew up, the steps are too long, or the "
            "vector field left its domain. Check the field, and try shorter or adaptive steps."
        )
        dt_min_reached = (
            "The step size fell below the minimum, `dtmin`. Lower `dtmin`, loosen the tolerances, or set "
            "`force_dtmin=True`."
        )
        event_occurred = "An event ended the solve."
        max_steps_rejected = (
            "More steps were rejected in a row than `ClipStepSizeController` can revisit. Increase "
            "`store_rejected_steps`."
        )
        internal_error = "An internal error occurred. Please report it."
        step_size_collapsed = (
            "The step size collapsed until it no longer changed `t`: the solution blows up here, the vector field is "
            "NaN or singular (or a history or an integrand is), or the step is too small for the floating-point "
            "precision. Check the field near this time, or use float64."
        )
        nonfinite_time = "`t0` must be finite and `t1` must not be NaN."
        invalid_t1 = "`t1` is infinite with no `max_steps` and no `event`, so the solve would never end."
        invalid_dt0 = "`dt0` must be nonzero, not NaN, and have the sign of `t1 - t0`."
        invalid_ts = "`saveat.ts` must lie between `t0` and `t1`, be sorted from `t0` towards `t1`, and hold no NaN."
        invalid_tolerances = "`rtol` and `atol` must not be negative or NaN, and no component may have both zero."
        invalid_step_ts = "`StepTo(ts=...)` must start at `t0`, end at `t1`, and be strictly monotonic between them."
        nonlinear_divergence = (
            "Newton's iteration did not converge in a step that could not be rejected. Use shorter steps, or "
            "`PIDController`."
        )
        nonlinear_max_steps_reached = (
            "The `root_finder` ran out of iterations in a step that could not be rejected. Raise "
            "`root_find_max_steps`, or use shorter steps or `PIDController`."
        )
        inconsistent_constraints = (
            "No state was found that satisfies the constraints of the DAE. Start `y0`, or `yp0`, nearer to one. If the "
            "equations depend on each other, remove any that is redundant. Or the index is above 1 and the pattern "
            "hides it: write out the zeros and the terms that cancel, rather than pass them in an array."
        )
        max_events_reached = "There were more events than `max_events`. Raise it, unless they are piling up."
        events_piled_up = (
            "Events piled up: a condition came back to its root sooner than the precision can resolve, as a ball does "
            "when it comes to rest. Add a condition that stops the solve, or an `effect` that ends the chatter."
        )
        nonfinite_condition = "An event's `cond_fn` gave NaN, so the event could not be detected."
        nonfinite_effect = "An `effect` returned a state that holds NaN or infinity."
        invalid_impulse_ts = "The times of `impulses` must hold no NaN."
        invalid_jacobian = (
            "`jacobian` or `time_derivative` does not match the vector field, and a Rosenbrock method needs them "
            "exact. Correct it, leave it out, or use `Radau5` or `BDF`, which can do with an approximation."
        )
        invalid_sparsity = (
            "The Jacobian or `mass_matrix` has a nonzero entry outside `jacobian_sparsity`. Complete the pattern: "
            "row i lists the components that equation i reads."
        )
        invalid_brownian_tree = "A `VirtualBrownianTree` needs finite `t0 < t1` and a positive `tol`."
        outside_brownian_tree = (
            "A `VirtualBrownianTree` is defined only from its own `t0` to `t1`. Widen that interval."
        )
        invalid_langevin_terms = "The Langevin drift and diffusion terms must have the same `gamma` and `u`."
        # Stored results hold their place in this list, so new ones go last.
        sensitivity_unresolved = (
            "The sensitivity, not the solution, could not be held to the tolerances: it is so much rougher that its "
            "error control ran out of steps or of precision. Raise `max_steps`, loosen the tolerances, use "
            "`AutoSwitch()` in case it is stiff, or pass the times at which it jumps as `jump_ts`. "
            "To take the derivative without that control, pass "
            "`adjoint=RecursiveCheckpointAdjoint(control_sensitivities=False)`."
        )
        negative_state = (
            "A `nonnegative` component is negative in `y0` or after an effect, or the vector field drives it below "
            "zero. Its rate must not be negative where it is zero. Correct that, or leave it out of the mask."
        )
        invalid_delays = "`delays` must not be negative or NaN."
        delay_backwards = "A `DelayTerm` can only be solved forwards, so `t1` must not lie before `t0`."
        past_too_long = (
            "The past of the delay equation outgrew its buffer, whose size follows from `max_steps`. Set `max_steps` "
            "higher, or loosen the tolerances."
        )
        delay_iteration_diverged = (
            "A step that is longer than a delay reads its own end, and its iteration did not converge. Use shorter "
            "steps, or `PIDController`."
        )
        event_driven_by_noise = (
            "Noise drives the condition of an event, so the event's time has no derivative along a path: that of the "
            "steps would be far from the derivative of the mean. Differentiate a smooth function of the path, such as "
            "a discount for the time beyond the boundary, or take finite differences of the mean."
        )
        kept_straying = (
            "Errors kept taking a component below zero, where its equation runs away. Lower `atol` below the smallest "
            "value that this component takes, or pass `nonnegative=True`."
        )
        switch_not_located = (
            "The derivative would leave out that a switch in the vector field moves, as the solve stepped across its "
            "jump. That happens if the solution slides along the switch, if a branch is NaN beyond it, if it is an "
            "`argmax` or `argsort` or depends on a loop's carry, in an SDE, and with `BacksolveAdjoint`. Smooth it, as "
            "with `jax.nn.sigmoid`, or remove that cause. A jump with no comparison, as in `v / abs(v)`, at the cut of "
            "`arctan2` or at a repeated knot of `interp`, is located once it is written with `jnp.sign` or "
            "`jnp.where`. To take the derivative without that part, pass `locate_switches=False`."
        )
        beyond_float32 = (
            "A number in the vector field left the range of float32, 1e-38 to 3e38, by enough to change the solution. "
            'Turn on float64 with `jax.config.update("jax_enable_x64", True)` at the start, or choose units in which '
            "the numbers are nearer to 1."
        )
        no_steady_state = (
            "No steady state was found: the solution was still changing, as it does on a limit cycle or if it grows "
            "without bound. If it is forced or dosed periodically, pass `period`, and leave out any running total. If "
            "it only settles slowly, raise `max_steps`."
        )
        unstable_steady_state = (
            "The solution stays at a steady state that is unstable, as a symmetry or rounding can make it do. Any "
            "disturbance would take it elsewhere, so perturb `y0`."
        )
        invalid_period = "`period` must be positive and finite, and all `impulses` must lie in [`t0`, `t0 + period`)."


# Diffrax's older name. As a member of its own it would have another number.
setattr(RESULTS, "discrete_terminating_event_occurred", RESULTS.event_occurred)  # noqa: B010


def code_of(result: Any) -> Scalar:
    """The integer that stands for a result inside the loop."""
    if not isinstance(result, RESULTS):
        result = RESULTS.promote(result)
    return jax.tree.leaves(result)[0]


_RESULT_STRUCTURE = jax.tree.structure(RESULTS.successful)
SUCCESS = code_of(RESULTS.successful)


def result_of(code: Scalar) -> Any:
    return _RESULT_STRUCTURE.unflatten([code])


def text_of(result: Any) -> str:
    return RESULTS[result]  # type: ignore[misc]


def first_failure(code: Scalar, failed: Scalar, result: Any) -> Array:
    """`result`'s code where `failed`, unless `code` already reports a failure."""
    return jnp.where((code == SUCCESS) & failed, code_of(result), code)


def first_code(*codes: Scalar) -> Scalar:
    """The first of `codes` that reports a failure, if any does."""
    open_codes = [code for code in codes if code is not SUCCESS] or [SUCCESS]
    return functools.reduce(lambda earlier, later: jnp.where(earlier == SUCCESS, later, earlier), open_codes)


def is_successful(result: Any) -> Array:
    """Whether the solve reached `t1`."""
    return result == RESULTS.successful


def is_event(result: Any) -> Array:
    """Whether an event stopped the solve."""
    return result == RESULTS.event_occurred


def is_okay(result: Any) -> Array:
    """Whether the solve ended as intended: at `t1`, or at an event."""
    return is_successful(result) | is_event(result)
