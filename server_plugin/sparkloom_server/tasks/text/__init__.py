"""The tasks that read text."""
