"""Counting predictions and tokens, and telling what a host has loaded."""
