"""Closed mass-action networks of any size, with rate constants over seven decades."""

from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

Kind = Literal["random", "local"]
Reaction = tuple[list[int], list[int]]
"""The reactants and the products."""

ATOL_OVER_RTOL = 1e-3
_END, _SAVES, _REACH = 100.0, 20, 8


@dataclass(frozen=True, eq=False)
class Network:
    stoichiometry: np.ndarray  # Dense, with a row for each species and a column for each reaction.
    first: np.ndarray
    second: np.ndarray  # One past the last species, if a reaction has one reactant.
    masses: np.ndarray  # `masses @ y` is conserved, which bounds every concentration.
    rates: np.ndarray
    y0: np.ndarray
    end: float
    ts: np.ndarray
    weights: np.ndarray

    def f(self, t: Any, y: Any, rates: Any, xp: Any = jnp) -> Any:
        y1 = xp.append(y, 1.0)
        return self.stoichiometry @ (rates * y1[self.first] * y1[self.second])

    def loss(self, ys: Any) -> Any:
        """Of the states at `ts`, one in each row."""
        return (self.weights * ys**2).sum()


def _reactions_of(own: int, near: np.ndarray, masses: np.ndarray, random: np.random.Generator) -> list[Reaction]:
    """A → B, A + B → C + D, and both directions of A + B ⇌ C. Each involves `own` and conserves mass."""

    def draw(mass: int, count: int, *taken: int) -> list[int]:
        free = (masses[near] == mass) & ~np.isin(near, [own, *taken])
        return random.choice(near[free], count, replace=False).tolist()

    (isomer,), (product,) = draw(masses[own], 1), draw(masses[own], 1)
    partner, leftover = draw(1, 2, product)
    parts, whole = ([own, *draw(1, 1)], draw(2, 1)) if masses[own] == 1 else (draw(1, 2), [own])
    return [([own], [isomer]), ([own, partner], [product, leftover]), (parts, whole), (whole, parts)]


def _near(place: int, species: int, kind: Kind) -> np.ndarray:
    start = np.clip(place - _REACH // 2, 0, species - _REACH - 1)
    return {"random": np.arange(species), "local": start + np.arange(_REACH + 1)}[kind]


def network(species: int, kind: Kind) -> Network:
    """Four reactions a species, of which there are at least 9. Every third species of a hidden chain is a dimer.

    The partners in a "local" reaction are at most 8 places apart in the chain. The species' numbers are shuffled.
    """
    random, masses = np.random.default_rng(0), 1 + (np.arange(species) % 3 == 2)
    reactions = [x for i in range(species) for x in _reactions_of(i, _near(i, species, kind), masses, random)]
    random.shuffle(reactions)  # type: ignore[arg-type]
    numbers = random.permutation(species)
    stoichiometry, factors = np.zeros((species, len(reactions))), np.full((2, len(reactions)), species)
    for j, (reactants, products) in enumerate(reactions):
        stoichiometry[numbers[reactants], j], stoichiometry[numbers[products], j] = -1, 1
        factors[: len(reactants), j] = numbers[reactants]
    return Network(
        stoichiometry,
        *factors,
        masses=masses[np.argsort(numbers)],
        rates=10 ** random.uniform(-3, 4, len(reactions)),
        y0=random.uniform(0.5, 1.5, species),
        end=_END,
        ts=np.linspace(0, _END, _SAVES + 1)[1:],
        weights=random.uniform(0.5, 1.5, (_SAVES, species)) / (_SAVES * species),
    )
