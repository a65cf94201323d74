"""What a study asks for: the typed config and the variants of a model. Imports no torch."""
