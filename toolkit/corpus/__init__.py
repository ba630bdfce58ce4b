"""Readers, writers and checkpoints. Knows rows, not models."""
