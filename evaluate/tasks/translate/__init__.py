"""Translation: `data` reads pairs of sentences, and `task` trains and scores."""
