"""Parameter estimation problems in the PEtab format (Schmiester et al., PLoS Comput. Biol. 17, 2021), version 1."""

import csv
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import yaml
from jax import Array

from . import sbml

_LOG_BASES = {"lin": 0.0, "log": 1.0, "log10": math.log(10)}
_STEADY = 1e3  # It stands for a measurement at an infinite time.


class Experiment:
    """The one with the most save times, without its pre-equilibration.

    `theta` holds the estimated parameters, each on its own scale.
    """

    def __init__(self, folder: Path, as_arrays: bool = False) -> None:
        spec = yaml.safe_load(min(x for x in folder.glob("*.yaml") if "solution" not in x.name).read_text("utf-8"))
        files = spec["problems"][0]
        parameters = {row["parameterId"]: row for row in _table(folder, spec["parameter_file"])}
        condition, self.ts = _longest(_table(folder, files["measurement_files"]))
        row = next(x for x in _table(folder, files["condition_files"]) if x["conditionId"] == condition)
        self.document = sbml.read(folder / files["sbml_files"][0])
        self.model = sbml.Model(self.document, list(dict.fromkeys([*parameters, *row])), as_arrays)

        free = [x for x in parameters.values() if float(x["estimate"])]
        self._bases = np.array([_LOG_BASES[x["parameterScale"]] for x in free])
        self.nominal, self._lower, self._upper = (
            np.array(
                [
                    math.log(float(x[column])) / b if b else float(x[column])
                    for x, b in zip(free, self._bases, strict=True)
                ]
            )
            for column in ("nominalValue", "lowerBound", "upperBound")
        )
        # Each input of the model is a number, or a parameter that is fixed or estimated.
        entries, names = [row.get(x, x).strip() for x in self.model.inputs], [x["parameterId"] for x in free]
        self._fixed = np.array(
            [float(parameters[x]["nominalValue"] if x in parameters else x or "nan") for x in entries]
        )
        self._sources = np.array([names.index(x) if x in names else -1 for x in entries])

    def start(self, theta: Array) -> tuple[Array, Array]:
        """`y0` and the field's `args`."""
        is_logged = self._bases > 0
        values = jnp.where(is_logged, jnp.exp(jnp.where(is_logged, theta, 0) * self._bases), theta)
        return self.model.initial(jnp.where(self._sources >= 0, values[self._sources], self._fixed))

    def samples(self, count: int) -> np.ndarray:
        """Values of `theta` from anywhere within the bounds, as a fit's starts are."""
        return np.random.default_rng(0).uniform(self._lower, self._upper, (count, len(self.nominal)))


def _table(folder: Path, names: Any) -> list[dict[str, str]]:
    texts = [(folder / name).read_text("utf-8-sig") for name in ([names] if isinstance(names, str) else names)]
    return [row for text in texts for row in csv.DictReader(text.splitlines(), delimiter="\t")]


def _longest(measurements: list[dict[str, str]]) -> tuple[str, np.ndarray]:
    """A condition and its times."""
    times: dict[tuple[str, str], set[float]] = {}
    for row in measurements:
        key = row.get("preequilibrationConditionId", ""), row["simulationConditionId"]
        times.setdefault(key, set()).add(float(row["time"]))
    best = max(times, key=lambda key: (len(times[key]), key))
    return best[1], np.union1d(0.0, np.nan_to_num(list(times[best]), posinf=_STEADY))
