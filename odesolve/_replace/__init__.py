"""Standing in for Diffrax in libraries that import it."""
