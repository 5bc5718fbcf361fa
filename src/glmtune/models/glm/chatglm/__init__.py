"""Private. ChatGLM2, ChatGLM3 and GLM-4 from their published layouts, on transformers' `glm` network."""
