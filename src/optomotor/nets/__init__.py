"""Layers, networks and policies."""
