"""Bringing a store of format 1 to the current format. No other code knows of an old record."""
