"""The backends, which answer requests: the engine, stock `generate` and servers."""
