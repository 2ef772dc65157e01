"""Tokenizers, and how they are learned, saved and loaded."""
