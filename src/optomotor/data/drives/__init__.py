"""Recorded drives: files in; frames, a camera and the route out."""
