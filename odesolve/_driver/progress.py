"""Progress meters."""

import abc
import functools
import importlib.util
from typing import Any, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback

from .._core.checks import optional_count, show
from .._core.display import Display, close_screen, open_screen, screen_of
from .._core.errors import InputError
from .._core.kinds import is_traced
from .._core.overrides import keeps
from .._core.screens import Bar, Lines, Tqdm
from .._core.time_checks import require_real_scalar
from .._core.trees import stop_gradient
from .._core.types import Scalar
from .._tracing.flow import when

MeterState = TypeVar("MeterState")
_TICKET = jax.ShapeDtypeStruct((), np.int32)


class AbstractProgressMeter(eqx.Module, Generic[MeterState]):
    """Reports how far a solve is. The methods of a subclass are traced, so they reach the host through callbacks.

    Its `step` runs in every attempt, and again wherever a gradient has to repeat steps.
    """

    @abc.abstractmethod
    def init(self) -> MeterState:
        """The state of a new meter: a pytree of arrays."""

    @abc.abstractmethod
    def step(self, state: MeterState, progress: Scalar) -> MeterState:
        """The state after an attempt that leaves `progress`, from 0 to 1, of the interval solved."""

    @abc.abstractmethod
    def close(self, state: MeterState) -> None:
        """Called once the solve has ended."""

    def _display(self) -> Display | None:
        """How the loop itself can report, in place of those three methods."""
        return None


class NoProgressMeter(AbstractProgressMeter):
    """Report nothing, at no cost: the default `progress_meter`."""

    def init(self) -> None:
        return None

    def step(self, state: None, progress: Scalar) -> None:
        return state

    def close(self, state: None) -> None:
        return None


class _Shown(NamedTuple):
    ticket: Array
    steps: Array


class _AbstractOnHost(AbstractProgressMeter):
    """Its methods serve a call by hand, or a subclass that overrides one. They call the host from the step."""

    @abc.abstractmethod
    def _settings(self) -> Display: ...

    def _display(self) -> Display | None:
        return self._settings() if keeps(self, _AbstractOnHost, "init", "step", "close") else None

    def init(self) -> _Shown:
        return _Shown(io_callback(functools.partial(open_screen, self._settings()), _TICKET), jnp.int32(0))

    def step(self, state: _Shown, progress: Scalar) -> _Shown:
        def shown(ticket: Array) -> Array:
            return jax.pure_callback(_show_slowest, _TICKET, ticket, fraction, vmap_method="broadcast_all")

        every, fraction = self._settings().steps, stop_gradient(progress)
        return _Shown(when(every is None or state.steps % every == 0, shown, state.ticket), state.steps + 1)

    def close(self, state: _Shown) -> None:
        jax.debug.callback(close_screen, state.ticket)


def _show_slowest(ticket: Any, progress: Any) -> Any:
    if screen := screen_of(ticket):
        screen.show(float(np.min(progress)))
    return ticket


class TextProgressMeter(_AbstractOnHost):
    """Print the percentage of the interval that is solved, each time that it has risen by over `minimum_increase`.

    Choose it for a log file. A batch reports its slowest member, or the share of its members that are done.

    Example:
        >>> from odesolve import Euler, ODETerm, TextProgressMeter, diffeqsolve
        >>> term, meter = ODETerm(lambda t, y, args: -y), TextProgressMeter(minimum_increase=0.4)
        >>> solution = diffeqsolve(term, Euler(), 0, 1, 0.25, 1.0, progress_meter=meter)
        0.00%
        50.00%
        100.00%
    """

    minimum_increase: Scalar = eqx.field(default=0.02, static=True, converter=lambda x: _as_increase(x))

    def _settings(self) -> Display:
        return Display(functools.partial(Lines, self.minimum_increase), increase=self.minimum_increase)


def _as_increase(value: Scalar) -> float:
    require_real_scalar("minimum_increase", value)
    if is_traced(value) or not value >= 0:
        raise InputError(f"`minimum_increase` must be a known number of at least 0, but got {show(value)}.")
    return float(value)


class BarMeter(_AbstractOnHost):
    """For `progress=True`."""

    def _settings(self) -> Display:
        return Display(Bar, steps=1)


class TqdmProgressMeter(_AbstractOnHost):
    """Draw a bar with the time that is left. Choose it at a terminal. It needs `pip install tqdm`.

    The bar moves at most once in `refresh_steps` steps, and about ten times a second.
    """

    refresh_steps: int = eqx.field(default=20, static=True)

    def __check_init__(self) -> None:
        optional_count("refresh_steps", self.refresh_steps, 1)
        if importlib.util.find_spec("tqdm") is None:
            raise InputError("`TqdmProgressMeter` needs tqdm. Run `pip install tqdm`, or use `TextProgressMeter`.")

    @staticmethod
    def _init_bar() -> Any:
        """Subclasses written on Diffrax override this to restyle the bar."""
        tqdm = importlib.import_module("tqdm").tqdm
        return tqdm(total=100, bar_format="{percentage:.2f}%|{bar}| [{elapsed}<{remaining}]")

    def _settings(self) -> Display:
        return Display(functools.partial(Tqdm, self._init_bar), steps=int(self.refresh_steps or 1))
