"""What differs between model families. Nothing here imports torch, so a model can be refused before it loads."""
