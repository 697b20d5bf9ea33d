"""The coefficients of stochastic Runge–Kutta methods."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.errors import InputError
from ..tableau import below_diagonal, numbers, read_method


@dataclass(frozen=True, eq=False)
class AdditiveCoeffs:
    """How W, H or K enters a method for additive noise: a weight in `a` for each stage, and `b_sol` at the end."""

    a: np.ndarray
    b_sol: float
    b_error = None


@dataclass(frozen=True, eq=False)
class GeneralCoeffs:
    """How W, H or K enters a method for general noise: rows `a` below the diagonal, and weights for each stage."""

    a: tuple[np.ndarray, ...]
    b_sol: np.ndarray
    b_error: np.ndarray | None


@dataclass(frozen=True, eq=False)
class StochasticButcherTableau:
    """The coefficients of an `AbstractSRK` with s stages.

    Attributes:
        a: The drift's rows for stages 2 to s, of lengths 1 to s − 1.
        b_sol: The drift's s weights.
        b_error: Its weights in the error estimate, or `None` if there is none.
        c: The nodes of stages 2 to s.
        coeffs_w: `AdditiveCoeffs` or `GeneralCoeffs` for the increment W.
        coeffs_hh: The same kind for H, or `None`.
        coeffs_kk: The same kind for K, or `None`.
        ignore_stage_f: For each stage, whether its drift is unused. Zero weights say the same, so it may be `None`.
        ignore_stage_g: Likewise for the diffusion.
    """

    a: Any
    b_sol: np.ndarray
    b_error: np.ndarray | None
    c: np.ndarray
    coeffs_w: Any
    coeffs_hh: Any
    coeffs_kk: Any
    ignore_stage_f: np.ndarray | None
    ignore_stage_g: np.ndarray | None

    def is_additive_noise(self) -> bool:
        return np.ndim(self.coeffs_w.b_sol) == 0

    def __post_init__(self) -> None:
        s = len(self.b_sol)
        if self.coeffs_kk is not None and self.coeffs_hh is None:
            raise InputError("`coeffs_kk` needs `coeffs_hh` too.")
        if not np.isclose(np.sum(self.b_sol), 1):
            raise InputError(f"`b_sol` must sum to 1, but got {np.sum(self.b_sol)}.")
        if np.shape(self.c) != (s - 1,):
            raise InputError(f"`c` must have shape ({s - 1},) for {s} stages, but it has {np.shape(self.c)}.")
        parts = {"": self, "coeffs_w.": self.coeffs_w, "coeffs_hh.": self.coeffs_hh, "coeffs_kk.": self.coeffs_kk}
        for name, part in parts.items():
            if part is not None:
                _check_shapes(name, part, s, bool(name) and self.is_additive_noise())


def _check_shapes(name: str, part: Any, s: int, is_additive: bool) -> None:
    rows, weights = ([()] * s, ()) if is_additive else ([(i,) for i in range(1, s)], (s,))
    if (came := [np.shape(row) for row in part.a]) != rows:
        raise InputError(f"`{name}a` must have entries of shapes {rows} for {s} stages, but they are {came}.")
    for field in ("b_sol", "b_error"):
        if (value := getattr(part, field)) is not None and np.shape(value) != weights:
            raise InputError(f"`{name}{field}` must have shape {weights}, but it has {np.shape(value)}.")


def load_stochastic(name: str) -> StochasticButcherTableau:
    data = read_method(name)

    def coefficients(part: dict[str, Any]) -> Any:
        a, b = numbers(part["a"]), numbers(part["b"])
        return GeneralCoeffs(below_diagonal(a), b, numbers(part["b_error"])) if b.ndim else AdditiveCoeffs(a, float(b))

    drift = (
        list(below_diagonal(numbers(data["A"]))),
        numbers(data["b"]),
        numbers(data["b_error"]),
        numbers(data["c"])[1:],
    )
    return StochasticButcherTableau(*drift, coefficients(data["W"]), coefficients(data["H"]), None, None, None)
