"""Whole jobs, which are handed a loaded method and engine."""
