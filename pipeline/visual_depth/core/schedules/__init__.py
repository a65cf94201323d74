"""The schedules of the evaluation loop, which say what is asked next and how the error rate is shared."""
