"""A rough time for one evaluation of a field, in nanoseconds on a CPU. Only its ratio to other such times is used."""

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from .._loop.survey import multiplications
from .._native.translate import computes
from .._tracing.primitives import CALLBACKS, SCATTERS

# For each element of a result, and for each multiplication of a product.
_ARITHMETIC, _PRODUCT = 0.06, 0.15
_DEARER = dict.fromkeys("cos div exp expm1 log log1p logistic pow sin sqrt tanh".split(), 0.7) | {"fft": 8}  # noqa: SIM905
_INDEXED, _CALLBACK, _TURNS_OF_A_LOOP = 0.5, 2e4, 10


def _of_equation(equation: JaxprEqn) -> float:
    name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
    if name in SCATTERS or name == "gather":
        return _INDEXED * (equation.outvars[0] if name == "gather" else equation.invars[2]).aval.size  # type: ignore[attr-defined]
    if name == "odesolve_sparse_product":
        return _INDEXED * len(equation.params["places"].rows)
    if inner:
        return equation.params.get("length", _TURNS_OF_A_LOOP if name == "while" else 1) * sum(map(cost_of, inner))
    elements = max((x.aval.size for x in (*equation.invars, *equation.outvars)), default=0)  # type: ignore[attr-defined]
    if name in CALLBACKS:
        return _CALLBACK + 10 * elements
    return _PRODUCT * multiplications(equation) or computes(equation) * elements * _DEARER.get(name, _ARITHMETIC)


def cost_of(jaxpr: Jaxpr) -> float:
    return sum(map(_of_equation, jaxpr.eqns))
