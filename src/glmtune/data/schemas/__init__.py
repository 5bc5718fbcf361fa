"""Recognize layouts such as Alpaca and ShareGPT, and read them. Start at `conversations.py`."""
