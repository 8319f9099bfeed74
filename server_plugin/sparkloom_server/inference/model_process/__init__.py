"""The process that runs models for all of a host's Spark sessions. docs/architecture.md describes it."""
