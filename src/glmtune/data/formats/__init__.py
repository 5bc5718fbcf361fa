"""Read files into records. Start at `readers.py`, whose `FORMATS` lists the formats."""
