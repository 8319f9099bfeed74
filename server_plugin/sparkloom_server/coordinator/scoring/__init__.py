"""Scoring jobs: from a table to a folder of predictions, with each row in it exactly once."""
