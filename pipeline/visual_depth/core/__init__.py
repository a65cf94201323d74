"""Ask, score, price and decide: plain functions over a backend, samples and settings. They need no workflow."""
