"""Write the files in `data/`. From a checkout of the released commit that holds this folder, with the oldest JAX:

python -m tests.released.write
"""

import json
import pickle
from pathlib import Path

import equinox as eqx
import jax

from tests.released import objects, solves

DATA = Path(__file__).with_name("data")


def _write_json(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (DATA / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    jax.config.update("jax_enable_x64", True)
    _write_json("signatures.json", objects.signatures())
    _write_json("results.json", objects.result_numbers())
    stored = {name: objects.solution(solver, **options) for name, (solver, options) in objects.SOLUTIONS.items()}
    for name, value in (stored | {"settings": objects.settings()}).items():
        (DATA / f"{name}.pickle").write_bytes(pickle.dumps(value))
        eqx.tree_serialise_leaves(DATA / f"{name}.eqx", value)
    (DATA / "solve_ivp.pickle").write_bytes(pickle.dumps(objects.ivp_result()))
    eqx.tree_serialise_leaves(DATA / "switching.eqx", objects.switching())
    _write_json("solves.json", {name: solves.observe(name) for name in solves.SOLVES})


if __name__ == "__main__":
    main()
