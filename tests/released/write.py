"""Write the files in `data/`. From a checkout of a release that holds this folder, with the oldest JAX:

python -m tests.released.write format2

Each release adds a folder of objects, and renews the signatures, results and solves.
"""

import json
import pickle
import sys
from pathlib import Path

import equinox as eqx
import jax

from tests.released import objects, solves

DATA = Path(__file__).with_name("data")


def _write_json(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (DATA / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _write_objects(folder):
    trees = {name: objects.solution(solver, **options) for name, (solver, options) in objects.SOLUTIONS.items()}
    trees |= {name: make() for name, (make, _) in objects.FEATURES.items()}
    trees |= {"settings": objects.settings(), "later_settings": objects.later_settings()}
    trees |= {"traced_ivp": objects.traced_ivp_result()}
    others = {"solve_ivp": objects.ivp_result(), "default_ivp": objects.default_ivp_result()}
    folder.mkdir(exist_ok=True)
    for name, value in trees.items():
        eqx.tree_serialise_leaves(folder / f"{name}.eqx", value)
    for name, value in (trees | others | {"public": objects.public_values()}).items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


def main(folder):
    jax.config.update("jax_enable_x64", True)
    _write_objects(DATA / folder)
    _write_json("signatures.json", objects.signatures())
    _write_json("results.json", objects.result_numbers())
    _write_json("solves.json", {name: solves.with_reference(name) for name in solves.SOLVES})


if __name__ == "__main__":
    main(*sys.argv[1:])
