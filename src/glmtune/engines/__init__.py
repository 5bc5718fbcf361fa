"""Engines compute one optimizer step: with torch (one process, DDP, FSDP2, tensor parallel) or DeepSpeed ZeRO.

Start at `protocol.Engine`, then `base.BaseEngine.step`. `layerwise` orders a step whose weights are streamed.
"""
