"""What several benchmarks use. Nothing here is a benchmark."""
