"""Running a study: its rules, what is stale, what work is left, and the processes that do it."""
