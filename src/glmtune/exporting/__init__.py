"""Write a trained model for other programs, and check it by reading it back. Start at `formats/base.py`."""
