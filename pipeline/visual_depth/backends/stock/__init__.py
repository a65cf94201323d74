"""The backends for models that the engine cannot run, which use transformers' own `generate`."""
