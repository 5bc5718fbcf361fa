"""The process's surroundings: terminal, environment, optional libraries. Start with `messages`."""
