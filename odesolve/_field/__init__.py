"""Reading a vector field from its jaxpr: the passes that rewrite it, and its switches, tables and cost."""
