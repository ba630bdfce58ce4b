"""From rows to answers: scoring methods, decisions, and the tiers that keep them cheap."""
