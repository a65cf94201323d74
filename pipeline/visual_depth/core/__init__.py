"""The evaluation loop, from samples and settings to a verdict. `evaluate.py` is the place to start reading."""
