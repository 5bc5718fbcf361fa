"""Translate a model for llama.cpp and Ollama. `formats/gguf.py` puts these parts together.

`architectures.py` says which types llama.cpp runs, with their settings. `tensors.py` names and rearranges their
weights, and `file.py` writes them. `vocabulary.py` converts the tokenizer, `prompts.py` the chat template for
llama.cpp, and `modelfile.py` the same for Ollama.
"""
