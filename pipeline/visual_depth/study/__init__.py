"""A config as jobs: the kinds of job that every stage is built from, and the stage `methods`."""
