"""Running a stored model over rows, inside the caller's own Spark plan."""
