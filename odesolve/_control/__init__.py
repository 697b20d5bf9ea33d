"""The size of the next step, and the breakpoints that it may not cross."""
