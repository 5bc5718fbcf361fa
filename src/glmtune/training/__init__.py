"""The training loop, its schedule and callbacks. Start at `loop`.

To resume, `commands/train.py` finds a checkpoint through `checkpoint`, and loads it into the model and the engine.
"""
