"""Euler's method."""

from collections.abc import Callable
from typing import Any, ClassVar

from .._core.overrides import keeps
from .._core.results import RESULTS
from .._core.types import Packed, PyTree, Scalar
from .._paths.local import LocalLinearInterpolation
from .._terms.base import AbstractTerm
from .._terms.equation import Equation
from .base import AbstractItoSolver
from .by_hand import bind_by_hand
from .explicit import ExplicitMethod, WeightedDense
from .method import Accuracy, Interval, Method
from .tableau import load_explicit

_METHOD = load_explicit("euler")


class _Line(WeightedDense):
    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        return {"y0": self.equation.layout.unpack(y0), "y1": self.equation.layout.unpack(y1)}


def _euler(equation: Equation) -> Method:
    return ExplicitMethod(equation, _METHOD.tableau, _Line(equation, _METHOD.tableau, _METHOD.dense), lambda *_: 0)


class Euler(AbstractItoSolver):
    """Order 1, one evaluation per step, linear dense output and no error estimate.

    Choose it for the cheapest constant steps, as when a neural ODE need not be solved accurately.
    """

    term_structure: ClassVar[PyTree] = AbstractTerm
    interpolation_cls: ClassVar[Callable[..., Any]] = LocalLinearInterpolation

    def order(self, terms: PyTree) -> int:
        return 1

    def strong_order(self, terms: PyTree) -> float:
        return 0.5

    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> None:
        return None

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: None, made_jump: Scalar
    ) -> tuple[PyTree, None, dict[str, PyTree], None, Any]:
        equation, step, y = bind_by_hand(self, terms, t0, t1, y0, args, made_jump)
        method = _euler(equation)
        info = method.dense.info(step, y, method.replay(step, y, None, None).y1, None)
        return info["y1"], None, info, None, RESULTS.successful

    def func(self, terms: PyTree, t0: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        return terms.vf(t0, y0, args)

    def _bind(self, equation: Equation, accuracy: Accuracy) -> Method:
        if keeps(self, Euler, "init", "step", "interpolation_cls"):
            return _euler(equation)
        return super()._bind(equation, accuracy)
