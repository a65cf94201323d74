"""The paper's experiments, one to a file, and the verdicts on its claims."""
