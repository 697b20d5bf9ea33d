"""What `solve_ivp` returns."""

from typing import Any, NamedTuple

import numpy as np

from .._core.lazy import jax, jnp
from .late import with_jax

# The codes of some `RESULTS`, which needs JAX. They are stored in files, and so never change.
SUCCESSFUL, MAX_STEPS_REACHED, EVENT_OCCURRED, INVALID_SPARSITY = 0, 1, 11, 28
_ENDINGS = {
    SUCCESSFUL: "The solver successfully reached the end of the integration interval.",
    EVENT_OCCURRED: "A termination event occurred.",
}
_STATUS = dict(zip(_ENDINGS, (0, 1), strict=True))
_COUNTS = {"nfev": "num_vf_evals", "njev": "num_jacobian_evals", "nlu": "num_factorisations"}


def message_of(code: Any, t: Any, negative: Any = None, faults: Any = None) -> str:
    """The two for a success are SciPy's, which programs compare with."""
    return _ENDINGS.get(int(code)) or with_jax.describe(code, t, False, negative, faults)


class OdeResult(dict[str, Any]):
    """A dictionary whose entries are also attributes. From a traced solve, it works `message` out when asked."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __dir__(self) -> list[str]:
        return sorted({*self, "message"})

    def __missing__(self, name: str) -> Any:
        if name != "message" or "result" not in self:
            raise KeyError(name)
        return with_jax.messages_of(self)

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=6, edgeitems=2):
            lines = [f"{name:>9}: " + str(value).replace("\n", "\n" + 11 * " ") for name, value in self.items()]
        return "\n".join(lines)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), value) for name, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> "OdeResult":
        return cls(zip(names, values, strict=True))


class Outcome(NamedTuple):
    """Of one solve, in the user's time. Outside a transform it holds NumPy's arrays, which have no padding."""

    code: Any
    t_reached: Any
    t: Any
    y: Any
    sol: Any
    counts: dict[str, Any]
    negative: Any  # With `nonnegative`, flags on the components that went below zero.
    events: Any = ()  # The times and the states of each.
    # Outside a transform: the last state, the ends of the steps if they were kept, and the faults.
    y_reached: Any = None
    steps: Any = None
    faults: Any = None  # For a DAE, flags on the equations that could not be satisfied.
    t_stiff: Any = None  # Where the explicit half of the default method gave up.


def ode_result(outcome: Outcome, has_events: bool, error: tuple[Any, Any] | None) -> OdeResult:
    """The `error` is an estimate, with the code of the solve that gave it."""
    code, counts, events, is_known = outcome.code, outcome.counts, outcome.events, type(outcome.code) is int
    status = _STATUS.get(code, -1) if is_known else jnp.select([code == x for x in _STATUS], [*_STATUS.values()], -1)
    result = OdeResult(
        {"message": message_of(code, outcome.t_reached, outcome.negative, outcome.faults)} if is_known else {}
    )
    result.update(success=status >= 0, status=status, t=outcome.t, y=outcome.y, sol=outcome.sol)
    for i, name in enumerate(("t_events", "y_events")):
        result[name] = [x[i] for x in events] if has_events and (events or is_known) else None
    for name, count in _COUNTS.items():
        result[name] = counts.get(count, 0)
    if not is_known:
        details = {"result": with_jax.result_of(code), "t_reached": outcome.t_reached}
        details |= {"estimate_result": error and with_jax.result_of(error[1]), with_jax.NEGATIVE: outcome.negative}
        result.update({name: x for name, x in details.items() if x is not None})
    if error is not None:
        result["y_error"] = error[0]
    return result
