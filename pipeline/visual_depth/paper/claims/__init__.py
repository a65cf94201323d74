"""Tests the paper's claims, each with a statistic and a rule that do not depend on the results."""
