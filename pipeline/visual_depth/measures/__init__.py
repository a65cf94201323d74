"""Pure functions from numbers and texts to numbers."""
