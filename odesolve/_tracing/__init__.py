"""Tracing functions, interpreting their jaxprs, and telling whether two functions are the same."""
