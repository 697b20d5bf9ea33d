"""The places where a field jumps, found in its jaxpr."""
