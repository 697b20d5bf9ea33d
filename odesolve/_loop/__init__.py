"""The checkpointed while loop. It knows nothing of differential equations."""
