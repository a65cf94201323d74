"""Models that the engine cannot run, through transformers' own `generate`."""
