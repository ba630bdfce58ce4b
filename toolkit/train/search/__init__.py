"""Search for label words and templates, as in LM-BFF."""
