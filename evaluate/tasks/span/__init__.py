"""Extractive answers: `task` fine-tunes, and `pretrained` runs Hugging Face models."""
