"""Running one member's jaxpr for a whole chunk. Control flow is shared, and masks the lanes that would not take it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from ..._core.jaxprs import CALLS, apply_equation, callee, interpret, opened, scan_counts
from ..._core.types import Leaves, Mask
from ..batch import Level
from .arrays import Laned, apply_in_lanes, is_laned, shape_of, stored, widened


def _is_variable(atom: Any) -> bool:
    return not isinstance(atom, Literal)


def _either(a: Sequence[bool], b: Sequence[bool]) -> Mask:
    return tuple(x or y for x, y in zip(a, b, strict=True))


def _cut(values: Sequence[Any], first: int, second: int) -> tuple[Any, Any, Any]:
    return values[:first], values[first : first + second], values[first + second :]


class Chunk:
    """The members of `level`, one in each lane."""

    def __init__(self, level: Level) -> None:
        self.level, self.lanes = level, level.size
        self._known: dict[tuple[Any, Mask], Mask] = {}

    def run(self, jaxpr: Any, operands: Sequence[Any]) -> Leaves:
        jaxpr, constants = opened(jaxpr)
        uses = Counter(x for equation in jaxpr.eqns for x in set(filter(_is_variable, equation.invars)))
        uses.update(filter(_is_variable, jaxpr.outvars))

        def apply(equation: JaxprEqn, operands: Leaves) -> Leaves:
            outputs = zip(equation.outvars, self._apply(equation, operands), strict=True)
            return [stored(x) if uses[variable] > 1 else x for variable, x in outputs]

        return interpret(jaxpr, [*constants, *operands], apply)

    def _apply(self, equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
        name = equation.primitive.name
        if name in CALLS:  # Nothing is differentiated any more when a loop is lowered, so their rules can go.
            return self.run(callee(equation), operands)
        if name in ("cond", "scan", "while"):
            return getattr(self, f"_{name}")(equation, operands)
        if self._gathers(equation):
            return [jnp.moveaxis(widened(operands[0], self.lanes), -1, equation.params["axis"])]
        if any(map(is_laned, operands)):
            return apply_in_lanes(equation, operands, self.lanes)
        return apply_equation(equation, operands)

    def _gathers(self, equation: JaxprEqn) -> bool:
        return equation.primitive.name == "odesolve_everyones" and equation.params["level"] is self.level

    def _laned(self, jaxpr: Any, flags: Sequence[bool]) -> Mask:
        """Which outputs differ between lanes, given which inputs do."""
        jaxpr, _ = opened(jaxpr)
        if (key := (jaxpr, tuple(flags))) not in self._known:
            laned = {v for v, flag in zip(jaxpr.invars[::-1], flags[::-1], strict=False) if flag}

            def read(atoms: Sequence[Any]) -> Mask:
                return tuple(_is_variable(x) and x in laned for x in atoms)

            for equation in jaxpr.eqns:
                found = self._laned_by(equation, read(equation.invars))
                laned.update(v for v, flag in zip(equation.outvars, found, strict=True) if flag)
            self._known[key] = read(jaxpr.outvars)
        return self._known[key]

    def _laned_by(self, equation: JaxprEqn, flags: Mask) -> Mask:
        name, params, count = equation.primitive.name, equation.params, len(equation.outvars)
        if name in CALLS:
            return self._laned(callee(equation), flags)
        if name == "cond" and not flags[0]:
            return tuple(map(any, zip(*(self._laned(x, flags[1:]) for x in params["branches"]), strict=True)))
        if name == "while":
            of_cond, of_body, carry = _cut(flags, params["cond_nconsts"], params["body_nconsts"])
            while (more := _either(carry, self._laned(params["body_jaxpr"], of_body + carry))) != carry:
                carry = more
            return (True,) * count if self._laned(params["cond_jaxpr"], of_cond + carry)[0] else carry
        if name == "scan":
            fixed, carry, rows = _cut(flags, *scan_counts(equation))
            while True:
                found = self._laned(params["jaxpr"], fixed + carry + rows)
                if (more := _either(carry, found[: len(carry)])) == carry:
                    return carry + found[len(carry) :]
                carry = more
        return (any(flags) and not self._gathers(equation),) * count

    def _arrays(self, values: Sequence[Any], flags: Mask) -> Leaves:
        return [widened(x, self.lanes) if flag else x for x, flag in zip(values, flags, strict=True)]

    def _select(self, mask: Array, new: Sequence[Any], old: Sequence[Any]) -> Leaves:
        def choose(a: Any, b: Any) -> Array:
            return lax.select(
                widened(Laned(mask), self.lanes, shape_of(a)), widened(a, self.lanes), widened(b, self.lanes)
            )

        return list(map(choose, new, old))

    def _while(self, equation: JaxprEqn, operands: Leaves) -> Leaves:
        params, flags = equation.params, self._laned_by(equation, tuple(map(is_laned, operands)))
        of_cond, of_body, init = _cut(operands, params["cond_nconsts"], params["body_nconsts"])

        def cond(carry: Leaves) -> Any:
            return self.run(params["cond_jaxpr"], [*of_cond, *_marked(carry, flags)])[0]

        def body(carry: Leaves) -> Leaves:
            return self.run(params["body_jaxpr"], [*of_body, *_marked(carry, flags)])

        init = self._arrays(init, flags)
        if not self._laned(params["cond_jaxpr"], (*map(is_laned, of_cond), *flags))[0]:
            return _marked(lax.while_loop(cond, lambda carry: self._arrays(body(carry), flags), init), flags)

        def masked(state: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
            carry = self._select(state[0], body(state[1]), _marked(state[1], flags))
            return cond(carry).array, carry

        return _marked(lax.while_loop(lambda state: jnp.any(state[0]), masked, (cond(init).array, init))[1], flags)

    def _scan(self, equation: JaxprEqn, operands: Leaves) -> Leaves:
        params, flags = equation.params, self._laned_by(equation, tuple(map(is_laned, operands)))
        fixed, init, rows = _cut(operands, *scan_counts(equation))
        of_carry, of_rows = flags[: len(init)], tuple(map(is_laned, rows))

        def body(carry: Leaves, row: Leaves) -> tuple[Leaves, Leaves]:
            outputs = self.run(params["jaxpr"], [*fixed, *_marked(carry, of_carry), *_marked(row, of_rows)])
            outputs = self._arrays(outputs, flags)
            return outputs[: len(init)], outputs[len(init) :]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(body, self._arrays(init, of_carry), self._arrays(rows, of_rows), **options)
        return _marked([*carry, *stacked], flags)

    def _cond(self, equation: JaxprEqn, operands: Leaves) -> Leaves:
        """Where lanes may differ, a later branch runs only if some lane takes it."""
        (index, *arguments), branches = operands, equation.params["branches"]
        flags = self._laned_by(equation, tuple(map(is_laned, operands)))
        calls = [lambda x=x: self._arrays(self.run(x, arguments), flags) for x in branches]
        if equation.params.get("branches_platforms") is not None:
            platforms = equation.params["branches_platforms"]
            return _marked(
                next(f for f, on in zip(calls, platforms, strict=True) if on is None or "cpu" in on)(), flags
            )
        if not is_laned(index):
            return _marked(lax.switch(index, calls), flags)
        chosen = calls[0]()
        for i, call in enumerate(calls[1:], 1):

            def taken(mask: Array = index.array == i, call: Any = call, old: Leaves = chosen) -> Leaves:
                return self._select(mask, _marked(call(), flags), _marked(old, flags))

            chosen = lax.cond(jnp.any(index.array == i), taken, lambda old=chosen: old)
        return _marked(chosen, flags)


def _marked(arrays: Sequence[Any], flags: Mask) -> Leaves:
    return [Laned(x) if flag else x for x, flag in zip(arrays, flags, strict=True)]
