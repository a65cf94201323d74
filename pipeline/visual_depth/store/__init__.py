"""Stored files: schemas, atomic writes, provenance and replies."""
