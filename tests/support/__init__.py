"""Real parts at a tiny size, shared by tests and benchmarks."""
