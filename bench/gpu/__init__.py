"""Timings and checks on a real GPU."""
