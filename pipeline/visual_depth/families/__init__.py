"""What differs between model families. Imports no torch, so a model can be refused before it loads."""
