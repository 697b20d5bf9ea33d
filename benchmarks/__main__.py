"""Run the benchmarks, store their figures and rewrite the manual's tables.

Name sections to run only those. `report` runs none, and prints every stored row.
"""

import argparse
import itertools
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from . import (
    accelerator,
    backends,
    batches,
    boundary,
    curves,
    daes,
    delays,
    dependents,
    driven,
    events,
    everyday,
    ivp,
    large,
    launches,
    meters,
    models,
    report,
    results,
    scalar_code,
    single,
    stiff,
    switches,
    tables,
    taylor,
    training,
    whole,
)
from .timing import Row

_ON_CPU: dict[str, Callable[[], Iterable[Any]]] = {
    "single": lambda: itertools.chain(single.speed(), tables.against_diffrax()),
    "training": training.training,
    "first_steps": training.first_steps,
    "dependents": dependents.dependents,
    "stiff": stiff.stiff,
    "models": models.models,
    "daes": daes.daes,
    "steady": daes.steady,
    "boundary": boundary.boundary,
    "large": large.solves,
    "large_gradients": large.gradients,
    "large_default": large.default,
    "large_growth": large.scaling,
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
    "whole": whole.whole,
    "everyday": everyday.everyday,
    "scalar_code": scalar_code.scalar_code,
    "meters": meters.meters,
    "first": lambda: itertools.chain(single.first(), stiff.stiff_first(), driven.first()),
    "scaling": lambda: itertools.chain(single.scaling(), tables.scaling(), stiff.banded()),
}


def main(names: list[str], copy_to: Path | None) -> None:
    jax.config.update("jax_enable_x64", True)
    os.environ["ODESOLVE_CACHE"] = "off"  # A first call is to compile.
    usual = _ON_CPU if jax.default_backend() == "cpu" else accelerator.SECTIONS
    sections = usual | {"launches": launches.launches}  # That needs JAX's CUDA plugin: see the Makefile.
    if unknown := set(names) - {*sections, "report"}:
        raise SystemExit(f"Unknown sections {sorted(unknown)}. On this device, choose from {list(sections)}.")
    setting, platform = results.present_setting(), jax.default_backend()
    for name in [x for x in names or usual if x != "report"]:
        rows, device = [], "h100" if name == "launches" else platform  # Counts are kept apart from times.
        for row in sections[name]():
            print(report.describe(row) if isinstance(row, Row) else ": ".join(row[:2]), flush=True)
            rows.append(row)
            stored = results.store(device, {name: results.Section(setting, rows)})
            if copy_to:
                shutil.copy(stored, copy_to)
        jax.clear_caches()
    if "report" in names:
        report.print_all(results.load_all())
    report.rewrite(results.load_all())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--copy-to", type=Path, help="a folder that also gets the results file, after every row")
    main(**vars(parser.parse_args()))
