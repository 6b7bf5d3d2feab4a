"""The processes of one job, and how they stop together."""
