"""Timing, and writing figures into the docs."""
