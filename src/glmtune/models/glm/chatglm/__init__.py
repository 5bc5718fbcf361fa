"""ChatGLM2, ChatGLM3 and GLM-4, run on transformers' `glm` network. Start at `family.py`."""
