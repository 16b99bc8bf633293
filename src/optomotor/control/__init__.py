"""Algorithms that learn a controller. They compute, and never print, plot or touch the disk."""
