"""Metrics: pure functions from texts and states to numbers."""
