"""Conversations and the chat template interface. Start at `conversation.py`."""
