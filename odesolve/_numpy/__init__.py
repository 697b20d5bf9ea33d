"""Recording what a Python function computes with NumPy, as a graph that `lowering` turns into JAX.

The function runs on placeholders. Only the types, calls and arguments that are modelled here are accepted. Anything
else raises `UntraceableError`, and the caller must run the function itself.
"""
