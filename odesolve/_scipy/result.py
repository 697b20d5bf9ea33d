"""What `solve_ivp` returns."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .._api.solution import describe
from .._core.errors import InputError
from .._core.platform import host_device
from .._core.results import RESULTS, SUCCESS, code_of
from .._core.trees import is_traced
from .._driver.positivity import NEGATIVE
from .._paths.dense import DenseInterpolation

_ENDINGS = {
    int(SUCCESS): "The solver successfully reached the end of the integration interval.",
    int(code_of(RESULTS.event_occurred)): "A termination event occurred.",
}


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
