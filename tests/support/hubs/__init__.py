"""Local stand-ins for the Hugging Face hub and for ModelScope."""
