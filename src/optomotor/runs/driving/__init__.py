"""Runs on a drive or on `road`: planning, the job, the score, what the report shows, and the model."""
