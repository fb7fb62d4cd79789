"""Loops over plain addresses and numbers. Nothing here imports from the package above."""
