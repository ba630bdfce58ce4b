"""The public entry points, which wire the other packages together. `toolkit` itself gives their names."""
