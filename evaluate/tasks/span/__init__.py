"""Extractive question answering: `data` reads questions, and `task` fine-tunes and scores."""
