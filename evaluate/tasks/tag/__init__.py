"""Tagging: `data` reads sentences, and `task` scores a Hugging Face tagger."""
