"""Runge–Kutta coefficients. Those of the built-in methods are in `tableaus/`, with their sources."""

import json
from dataclasses import dataclass, field
from fractions import Fraction
from importlib import resources
from typing import Any

import numpy as np

from .._core.checks import show
from .._core.errors import InputError


@dataclass(frozen=True, eq=False)
class ButcherTableau:
    """The coefficients of a Runge–Kutta method with s stages.

    Attributes:
        c: The nodes of stages 2 to s.
        b_sol: The s weights of the solution.
        b_error: The s weights of the error estimate, or `None` if there is none.
        a_lower: The rows of stages 2 to s below the diagonal, of lengths 1 to s − 1.
        a_diagonal: The diagonal of an implicit method.
        a_predictor: For an implicit method, rows like `a_lower` that guess each stage from the earlier ones.
        c1: The node of the first stage.
        ssal: Whether the solution is the last stage's state.
        fsal: Whether, besides, the last stage is the next step's first.
    """

    c: np.ndarray
    b_sol: np.ndarray
    b_error: np.ndarray | None
    a_lower: tuple[np.ndarray, ...]
    a_diagonal: np.ndarray | None = None
    a_predictor: tuple[np.ndarray, ...] | None = None
    c1: float = 0.0

    ssal: bool = field(init=False)
    fsal: bool = field(init=False)
    implicit: bool = field(init=False)
    num_stages: int = field(init=False)

    def __post_init__(self) -> None:
        def assign(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        for name in ("c", "b_sol", "b_error", "a_diagonal"):
            if getattr(self, name) is not None:
                assign(name, np.asarray(getattr(self, name), float))
        assign("a_lower", tuple(np.asarray(row, float) for row in self.a_lower))
        if self.a_predictor is not None:
            assign("a_predictor", tuple(np.asarray(row, float) for row in self.a_predictor))
        assign("num_stages", self.b_sol.size)
        assign("implicit", self.a_diagonal is not None)
        self._check_shapes()
        self._check_sums()
        diagonal = self._diagonal
        assign("ssal", bool(self.a_lower) and np.array_equal([*self.a_lower[-1], diagonal[-1]], self.b_sol))
        assign("fsal", bool(self.ssal and diagonal[0] == 0 and self.c1 == 0))

    @property
    def _diagonal(self) -> np.ndarray:
        return np.zeros(self.num_stages) if self.a_diagonal is None else self.a_diagonal

    def _check_shapes(self) -> None:
        s = self.num_stages
        for name, length in (("b_sol", s), ("c", s - 1), ("b_error", s), ("a_diagonal", s)):
            value = getattr(self, name)
            if value is not None and value.shape != (length,):
                raise InputError(f"`{name}` must have shape ({length},) for {s} stages, but it has {value.shape}.")
        for name, rows in (("a_lower", self.a_lower), ("a_predictor", self.a_predictor)):
            if rows is not None and (shapes := [row.shape for row in rows]) != [(i,) for i in range(1, s)]:
                raise InputError(f"`{name}` must have rows of lengths 1 to {s - 1}, but their shapes are {shapes}.")

    def _check_sums(self) -> None:
        row_sums = np.array([row.sum() for row in self.a_lower]) + self._diagonal[1:]
        error_sum = 0 if self.b_error is None else self.b_error.sum()
        for what, got, expected in (
            ("The rows of `a_lower` must sum to `c`", row_sums, self.c),
            ("`b_sol` must sum to 1", self.b_sol.sum(), 1),
            ("`b_error`, a difference of two sets of weights, must sum to 0", error_sum, 0),
        ):
            if not np.allclose(got, expected, rtol=1e-5, atol=1e-7):
                raise InputError(f"{what}, but got {got}.")


@dataclass(frozen=True, eq=False)
class DenseWeights:
    """A continuous extension y(θ) = y0 + Σ bᵢ(θ) kᵢ, which may need stages beyond the step's own."""

    order: int
    b: np.ndarray  # A row for each stage, from θ⁰ upwards.
    extra_c: np.ndarray
    extra_a: tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False)
class ExplicitCoefficients:
    order: int
    embedded_order: int | None
    tableau: ButcherTableau
    b_error_low: np.ndarray | None
    dense: DenseWeights


class MultiButcherTableau:
    """An additive method: a tableau for each term of a `MultiTerm`. At most one of them is implicit."""

    tableaus: tuple[ButcherTableau, ...]

    def __init__(self, *tableaus: ButcherTableau) -> None:
        if not tableaus or not all(isinstance(tableau, ButcherTableau) for tableau in tableaus):
            raise InputError(f"`MultiButcherTableau` takes one or more `ButcherTableau`s, but got {show(tableaus)}.")
        if len({tableau.num_stages for tableau in tableaus}) > 1 or sum(tableau.implicit for tableau in tableaus) > 1:
            raise InputError(
                "The tableaus of a `MultiButcherTableau` must have as many stages, and one at most be implicit."
            )
        self.tableaus = tableaus


def numbers(values: Any) -> Any:
    if values is None:
        return None
    return np.vectorize(lambda x: float(Fraction(x)), otypes=[float])(np.array(values, dtype=object))


def read_method(name: str) -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath("tableaus", f"{name}.json").read_text("utf-8"))


def below_diagonal(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(matrix[i, :i] for i in range(1, len(matrix)))


def load_explicit(name: str) -> ExplicitCoefficients:
    data = read_method(name)
    a, dense = numbers(data["A"]), data["dense"]
    extra_rows = tuple(numbers(row)[: len(a) + i] for i, row in enumerate(dense["extra_A"]))
    return ExplicitCoefficients(
        data["order"],
        data["embedded_order"],
        ButcherTableau(numbers(data["c"])[1:], numbers(data["b"]), numbers(data["b_error"]), below_diagonal(a)),
        numbers(data["b_error_low"]),
        DenseWeights(dense["order"], numbers(dense["b"]), numbers(dense["extra_c"]), extra_rows),
    )
