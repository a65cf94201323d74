"""From a config to jobs: what runs, on what, with which settings and resources."""
