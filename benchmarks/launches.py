"""What a step asks of a GPU, counted without one: kernel launches, and round trips to the host for a condition.

Each is in the program that XLA compiles for an H100, and counts as often as its loop or branch runs on the CPU.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import odesolve

from .h100 import as_on_a_gpu, compiled_text
from .timing import Row, times
from .turns import Turns, marked, turns_of

_LAUNCH = re.compile(r" (?:fusion|custom-call|copy|sort)\(")


class Program:
    """The computations of compiled HLO, with how often its loops and branches run."""

    def __init__(self, text: str, turns: Turns) -> None:
        found = re.findall(r"^(ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S)
        self._bodies, self._turns = {name: body for _, name, body in found}, turns
        self._entry = next(name for is_entry, name, _ in found if is_entry)

    def cost(self, name: str | None = None, runs: float = 1) -> np.ndarray:
        """The launches and round trips of a computation that runs so often."""
        body = self._bodies[name or self._entry]
        inner = (self._control_flow(x, runs) for x in body.splitlines() if re.search(r" (while|conditional|call)\(", x))
        return sum(inner, np.array([runs * len(_LAUNCH.findall(body)), 0.0]))

    def _control_flow(self, line: str, runs: float) -> np.ndarray:
        if callee := re.search(r"to_apply=(%[\w.\-]+)", line):
            return self.cost(callee[1], runs)
        site = int(found[1]) if (found := re.search(r'site(\d+)/(?:while|cond)"', line)) else -1
        if " conditional(" in line:
            listed = re.search(r"branch_computations=\{(.*?)\}", line)
            branches = listed[1].split(", ") if listed else re.findall(r"e_computation=(%[\w.\-]+)", line)[::-1]
            costs = (self.cost(x, self._turns[site, i]) for i, x in enumerate(branches))
            return sum(costs, np.array([0.0, runs]))
        ((condition, body),) = re.findall(r"condition=(%[\w.\-]+), body=(%[\w.\-]+)", line)
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):  # XLA then evaluates no condition.
            return self.cost(body, runs * int(known[1]))
        turns = runs if site < 0 else self._turns[site, 0]
        return self.cost(body, turns) + self.cost(condition, runs + turns) + np.array([0, runs + turns])


def cost_of(fn: Callable[..., Any], operand: Any) -> np.ndarray:
    closed, leaves = jax.make_jaxpr(fn)(operand), jax.tree.leaves(operand)
    return Program(compiled_text(marked(closed), *leaves), turns_of(closed, *leaves)).cost()


class Work(NamedTuple):
    field: Callable[..., Array]
    solver: str
    t1: float
    y0: np.ndarray  # With a row for each member.
    args: Any
    axis: int | None  # Of the members in `args`.

    def loss(self, library: Any, args: Any) -> tuple[Array, Array]:
        """Also the steps that the slowest member attempts, which all take together."""

        def member(y0: Array, args: Any) -> tuple[Array, Array]:
            solution = library.diffeqsolve(
                library.ODETerm(self.field), getattr(library, self.solver)(), 0, self.t1, None, y0, args,
                stepsize_controller=library.PIDController(1e-4, 1e-6), throw=False,
            )  # fmt: skip
            return solution.ys[0, 0], solution.stats["num_steps"]

        ends, steps = jax.vmap(member, (0, self.axis))(self.y0.astype(np.float32), args)
        return ends.sum(), steps.max()


def _lorenz(t: Array, y: Array, rho: Array) -> Array:
    return jnp.stack([10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])


def _robertson(t: Array, y: Array, k: Array) -> Array:
    first, second = k * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return jnp.stack([-first, first - second, second])


def _network(t: Array, y: Array, layers: list[Array]) -> Array:
    return layers[2] @ jnp.tanh(layers[1] @ jnp.tanh(layers[0] @ y))


def _works() -> dict[str, Work]:
    random, spread = np.random.default_rng(0), np.linspace(0.9, 1.1, 4096, dtype=np.float32)
    layers = [(random.normal(size=x) / x[1] ** 0.5).astype(np.float32) for x in ((128, 8), (128, 128), (8, 128))]
    return {
        "4,096 Lorenz by Tsit5": Work(_lorenz, "Tsit5", 10, np.ones((4096, 3)), 28 * spread, 0),
        "4,096 Robertson by Kvaerno5": Work(_robertson, "Kvaerno5", 100, np.eye(3)[[0] * 4096], 0.04 * spread, 0),
        "A network of width 128 on 256 samples": Work(
            _network, "Tsit5", 10, random.normal(size=(256, 8)), layers, None
        ),
    }


def _per_step(work: Work, library: Any) -> np.ndarray:
    """Forward, and for all that a gradient adds. A step is one of the solve alone."""
    loss = functools.partial(work.loss, library)
    forward, both = cost_of(loss, work.args), cost_of(jax.value_and_grad(loss, has_aux=True), work.args)
    return np.array([forward, both - forward]) / int(jax.jit(loss)(work.args)[1])


def _rounded(count: float) -> str:
    return f"{float(f'{count:.3g}'):,g}"


def launches() -> Iterator[Row]:
    with jax.enable_x64(False), as_on_a_gpu():
        for name, work in _works().items():
            ours, theirs = _per_step(work, odesolve), _per_step(work, diffrax)
            for way, own, peers in zip(("forward", "reverse"), ours, theirs, strict=True):
                parts = zip(own, peers, ("launches", "round trips"), strict=True)
                figure = "; ".join(f"{_rounded(a)} / {_rounded(b)} {what}, {times(a / b)}" for a, b, what in parts)
                yield Row(f"{name}, {way}", figure, "≤ 0.5×", bool((own > peers / 2).any()))
