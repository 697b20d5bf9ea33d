"""The entry point, its input checks and its result."""
