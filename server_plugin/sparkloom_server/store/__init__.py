"""Everything that must last, under one URI. Nothing here imports torch."""
