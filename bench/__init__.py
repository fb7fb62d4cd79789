"""Benchmarks on pytest-benchmark. docs/speed.md says how to run them."""
