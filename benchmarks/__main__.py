"""Run the benchmarks, store their figures and rewrite the report. Name sections to run those; `report` runs none."""

import argparse
import itertools
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from . import (
    accelerator,
    backends,
    batches,
    curves,
    delays,
    dependents,
    driven,
    events,
    ivp,
    large,
    meters,
    models,
    report,
    results,
    single,
    stiff,
    switches,
    tables,
    taylor,
    training,
)

_ON_CPU: dict[str, Callable[[], Iterable[Any]]] = {
    "single": lambda: itertools.chain(single.speed(), tables.against_diffrax()),
    "training": training.training,
    "first_steps": training.first_steps,
    "dependents": dependents.dependents,
    "stiff": stiff.stiff,
    "models": models.models,
    "large": large.solves,
    "large_gradients": large.gradients,
    "large_default": large.default,
    "large_growth": large.scaling,
    "large_first": large.first,
    "curves": curves.curves,
    "taylor": taylor.against_heyoka,
    "backends": backends.backends,
    "batches": batches.batches,
    "ensemble": batches.ensemble,
    "events": lambda: itertools.chain(events.events(), events.backsolve()),
    "switches": switches.switches,
    "delays": delays.delays,
    "global_error": delays.global_error,
    "driven": driven.driven,
    "ivp": ivp.ivp,
    "odeint": ivp.odeint,
    "ivp_first": ivp.first,
    "meters": meters.meters,
    "first": lambda: itertools.chain(single.first(), stiff.stiff_first(), driven.first()),
    "scaling": lambda: itertools.chain(single.scaling(), tables.scaling(), stiff.banded()),
}


def _verdict(row: Any) -> list[str]:
    return [f"{'misses' if row.missed else 'meets'} {row.target}"] if getattr(row, "target", "") else []


def main(names: list[str], copy_to: Path | None) -> None:
    jax.config.update("jax_enable_x64", True)
    sections = _ON_CPU if jax.default_backend() == "cpu" else accelerator.SECTIONS
    if unknown := set(names) - {*sections, "report"}:
        raise SystemExit(f"Unknown sections {sorted(unknown)}. On this device, choose from {list(sections)}.")
    for name in [x for x in names or sections if x != "report"]:
        rows = []
        for row in sections[name]():
            print(*row[:2], *_verdict(row), sep=": ", flush=True)
            rows.append(row)
            stored = results.store(name, rows)
            if copy_to:
                shutil.copy(stored, copy_to)
        jax.clear_caches()
    report.rewrite(results.load())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--copy-to", type=Path, help="a folder that also gets the results file, after every row")
    main(**vars(parser.parse_args()))
