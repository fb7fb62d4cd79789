"""What is timed: named workloads, and seeded random problems."""
