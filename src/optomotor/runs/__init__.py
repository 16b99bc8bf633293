"""The training loop and what it leaves behind: run folders, models and reports."""
