"""Find the groups in a corpus, and those that no label fits."""
