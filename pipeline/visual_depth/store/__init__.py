"""Stored files: schemas, atomic writes, provenance and the audit."""
