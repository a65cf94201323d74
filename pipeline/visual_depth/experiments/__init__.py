"""What each generating stage asks of the model: pure functions from a sample and settings to requests."""
