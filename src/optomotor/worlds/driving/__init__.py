"""Driving: a car beside a human's path, seen through a recording or on a road that is drawn exactly."""
