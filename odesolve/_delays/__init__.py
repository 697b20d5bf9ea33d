"""Delay equations: the stored past, steps that read their own end, and discontinuities that come back."""
