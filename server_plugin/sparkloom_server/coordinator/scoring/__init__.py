"""Scoring jobs: from rows to a folder or a table of predictions, with none of them in it twice."""
