"""Private. The first ChatGLM-6B, read from its published layout."""
