"""How one step is taken."""
