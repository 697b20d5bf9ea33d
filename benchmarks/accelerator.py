"""On a GPU or TPU, beside Diffrax on the same device."""

from collections.abc import Iterator

import numpy as np

from . import workloads as work
from .batches import batch_of, checked_race, rober, varied
from .compare import against_diffrax
from .driven import paths
from .timing import Row, versus


def small_systems() -> Iterator[Row]:
    yield against_diffrax("One Lorenz to t = 10", work.lorenz(10))
    for members in (4096, 2**18):
        both = checked_race(batch_of(work.lorenz(10), varied(np.ones(3), members, 1)))
        yield versus(f"{members:,} Lorenz to t = 10", *both)
    member = work.gradient(work.lotka_volterra(saves=20))
    yield versus("4,096 Lotka–Volterra gradients", *checked_race(batch_of(member, varied(member.x, 4096, 0.2))))
    yield rober(4096)


def large_systems() -> Iterator[Row]:
    yield against_diffrax("Neural ODE gradient, width 64, `vmap` of 64", work.gradient(work.neural_ode(64, 64)))
    wide = work.neural_ode(512, 1024, one_solve=True)
    yield against_diffrax("Neural ODE gradient, width 512, 1,024 in one state", work.gradient(wide))


def driven_systems() -> Iterator[Row]:
    yield paths("Euler", 2**16)
    yield paths("ShARK", 2**16)
    yield against_diffrax("Neural CDE gradient, adaptive steps", work.gradient(work.neural_cde(True)))


SECTIONS = {"accelerator": small_systems, "accelerator_large": large_systems, "accelerator_driven": driven_systems}
