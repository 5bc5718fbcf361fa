"""The optimizer, AdamW in 32 or 8 bits, and float16 loss scaling."""
