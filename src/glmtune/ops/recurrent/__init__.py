"""Recurrent layers over the segment tree: a segment starts from the convolution tail and the state of its parent."""
