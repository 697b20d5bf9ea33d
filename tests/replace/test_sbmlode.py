"""sbmlode, whose modules subclass `VeryChord` and restart the solve at each event, against a closed form.

The manual's example, which the tests also run, takes a gradient in reverse mode.
"""

import importlib.util
import json

import numpy as np
import pytest

from tests.common import close, run_in_child

pytestmark = pytest.mark.slow
RATE, LOW, TS = 0.7, 0.4, [0.0, 1.0, 2.0, 3.0]
MATH = '<math xmlns="http://www.w3.org/1998/Math/MathML">'
REFILLED = f"""<?xml version="1.0" encoding="UTF-8"?>
<sbml xmlns="http://www.sbml.org/sbml/level3/version2/core" level="3" version="2"><model id="refilled">
  <listOfParameters>
    <parameter id="x" value="1" constant="false"/>
    <parameter id="k" value="{RATE}" constant="true"/>
  </listOfParameters>
  <listOfRules>
    <rateRule variable="x">{MATH}<apply><times/><cn>-1</cn><ci>k</ci><ci>x</ci></apply></math></rateRule>
  </listOfRules>
  <listOfEvents><event id="refill" useValuesFromTriggerTime="true">
    <trigger initialValue="true" persistent="true">{MATH}<apply><lt/><ci>x</ci><cn>{LOW}</cn></apply></math></trigger>
    <listOfEventAssignments>
      <eventAssignment variable="x">{MATH}<cn>1</cn></math></eventAssignment>
    </listOfEventAssignments>
  </event></listOfEvents>
</model></sbml>"""


def test_decay_with_refills_and_its_derivative(tmp_path):
    """After n refills, x = exp(−kt) / LOWⁿ. So dx/dk = −tx, if the derivative includes the refills' movement."""
    if importlib.util.find_spec("sbmlode") is None:
        pytest.skip("sbmlode is not installed.")
    (tmp_path / "refilled.xml").write_text(REFILLED)
    printed = run_in_child(f"""
        import os, jax, jax.numpy as jnp, odesolve, sbmlode
        os.chdir({str(tmp_path)!r})
        jax.config.update("jax_disable_most_optimizations", True)
        sbmlode.OdeSystem.from_sbml("refilled.xml").write("refilled.py", fmt="diffrax", simulator=True)
        odesolve.replace_diffrax()
        import refilled

        def states(constants):
            return refilled.simulate(jnp.array({TS}), constants, adjoint=odesolve.ForwardMode()).x[:, 0]

        print([x.tolist() for x in jax.jvp(states, (refilled.P0,), (jnp.ones(1),))])
    """)
    ts = np.array(TS)
    exact = np.exp(-RATE * (ts % (-np.log(LOW) / RATE)))
    close(json.loads(printed), [exact, -ts * exact], 1e-5)
