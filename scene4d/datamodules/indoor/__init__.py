"""Indoor recordings and benchmarks."""
