"""What `solve_ivp` returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._api.solution import describe
from .._core.errors import InputError
from .._core.platform import host_device
from .._core.results import RESULTS, SUCCESS, code_of, result_of
from .._core.trees import is_traced
from .._driver.positivity import NEGATIVE
from .._paths.dense import DenseInterpolation

_ENDINGS = {
    int(SUCCESS): "The solver successfully reached the end of the integration interval.",
    int(code_of(RESULTS.event_occurred)): "A termination event occurred.",
}
_STATUS = dict(zip(_ENDINGS, (0, 1), strict=True))
_COUNTS = {"nfev": "num_vf_evals", "njev": "num_jacobian_evals", "nlu": "num_factorisations"}


def message_of(code: Any, t: Any, negative: Any = None) -> str:
    """The two for a success are SciPy's, which programs compare with."""
    return _ENDINGS.get(int(code)) or describe(code, t, False, negative)


@jax.tree_util.register_pytree_with_keys_class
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
        details = code_of(self["result"]), self["t_reached"]
        if is_traced(*details):
            return "The solve is being traced: test `success`, or read `message` outside the transform."
        (code, t), negative = np.broadcast_arrays(*details), self.get(NEGATIVE)
        texts = [message_of(code[i], t[i], None if negative is None else negative[i]) for i in np.ndindex(code.shape)]
        return np.array(texts, dtype=object).reshape(code.shape).tolist()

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
    # Outside a transform: the last state, and the ends of the steps if they were kept.
    y_reached: Any = None
    steps: Any = None
    t_stiff: Any = None  # Where the explicit half of the default method gave up.


def ode_result(outcome: Outcome, has_events: bool, error: tuple[Any, Any] | None) -> OdeResult:
    """The `error` is an estimate, with the code of the solve that gave it."""
    code, counts, events, is_known = outcome.code, outcome.counts, outcome.events, type(outcome.code) is int
    status = _STATUS.get(code, -1) if is_known else jnp.select([code == x for x in _STATUS], [*_STATUS.values()], -1)
    result = OdeResult({"message": message_of(code, outcome.t_reached, outcome.negative)} if is_known else {})
    result.update(success=status >= 0, status=status, t=outcome.t, y=outcome.y, sol=outcome.sol)
    for i, name in enumerate(("t_events", "y_events")):
        result[name] = [x[i] for x in events] if has_events and (events or is_known) else None
    for name, count in _COUNTS.items():
        result[name] = counts.get(count, 0)
    if not is_known:
        details = {"result": result_of(code), "t_reached": outcome.t_reached}
        details |= {"estimate_result": error and result_of(error[1]), NEGATIVE: outcome.negative}
        result.update({name: x for name, x in details.items() if x is not None})
    if error is not None:
        result["y_error"] = error[0]
    return result


def padded_length(length: int) -> int:
    """Lengths are rounded up, so that few of them need compiling."""
    return max(64, 1 << (length - 1).bit_length())


class OdeSolution:
    """The solution as a function of a time or a vector of them, with shape `(n,)` or `(n, len(t))`.

    Beyond `t_min` and `t_max` it continues the first or last step's polynomial, as SciPy's does.
    """

    def __init__(self, dense: DenseInterpolation, sign: float) -> None:
        self._dense, self._sign = dense, sign
        self.ts = sign * np.asarray(dense.ts)[: int(dense.ts_size)]
        self.t_min, self.t_max, self.n_segments = self.ts.min(), self.ts.max(), len(self.ts) - 1

    def __getstate__(self) -> dict[str, Any]:
        """JAX's arrays would be unpickled in single precision."""
        return vars(self) | {"_dense": jax.tree.map(np.asarray, self._dense)}

    def __call__(self, t: Any) -> np.ndarray:
        t = np.asarray(t, np.float64)
        if t.ndim > 1:
            raise InputError(f"`t` must be a time or a vector of times, but it has shape {t.shape}.")
        with jax.enable_x64(self._dense.ts.dtype == np.float64), jax.core.eval_context():
            if not isinstance(self._dense.ts, jax.Array):
                self._dense = jax.device_put(self._dense, host_device())
            ys = np.asarray(self._dense._extrapolate(np.resize(self._sign * t, padded_length(t.size))))
        return ys[: t.size].T.copy() if t.ndim else ys[0].copy()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedSolution:
    """The same function of time from a traced solve. It is NaN where the solve has not been."""

    dense: DenseInterpolation

    def __call__(self, t: Any) -> jax.Array:
        return self.dense.evaluate(t).T
