"""Training jobs: from a plan and a table to a published model."""
