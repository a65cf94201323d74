"""From scores to means, bounds and tests."""
