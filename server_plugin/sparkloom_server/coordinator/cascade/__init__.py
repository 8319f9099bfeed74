"""Scoring jobs in which a student answers in a large model's place."""
