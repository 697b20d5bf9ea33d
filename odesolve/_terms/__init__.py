"""What the equation is."""
