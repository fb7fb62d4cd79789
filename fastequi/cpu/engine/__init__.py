"""What all CPU planners use: blocks, staging, packed weights, jobs and threads."""
