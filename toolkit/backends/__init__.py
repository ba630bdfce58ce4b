"""Exports, sessions, batching and devices. Knows token ids, not labels."""
