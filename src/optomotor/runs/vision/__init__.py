"""Runs on images: planning them, the job that the loop advances, scores, exhibits and predictions."""
