"""The size of the next step."""
