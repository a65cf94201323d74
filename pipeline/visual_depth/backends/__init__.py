"""Whoever answers requests."""
