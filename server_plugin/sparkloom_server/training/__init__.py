"""Training as executors do it. Only `gang` knows of Spark, so the rest also runs without it."""
