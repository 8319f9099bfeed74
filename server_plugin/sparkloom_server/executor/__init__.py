"""What surrounds our work inside a Spark task. Nothing here imports torch until it is asked for a device."""
