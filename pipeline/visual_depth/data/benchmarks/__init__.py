"""Standard benchmarks, as the lmms-eval package defines them."""
