"""Task files, the template grammar, and rendering rows to token ids. Knows no model runtime."""
