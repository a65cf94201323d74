"""Holds the metrics, which are pure functions from texts and hidden states to numbers."""
