"""Handles stored files: their schemas, atomic writes, provenance and the reply cache."""
