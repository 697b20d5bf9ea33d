"""The checkpointed while loop. It knows nothing of differential equations."""

from . import primitive as primitive  # Registers the rules.
