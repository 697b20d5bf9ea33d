"""Near a steady state: finding it, whether it is stable, and its derivative."""
