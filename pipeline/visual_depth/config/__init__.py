"""Reads and validates the user's config."""
