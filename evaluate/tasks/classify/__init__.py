"""Classification and regression: `data` reads examples, and `task` fine-tunes and scores."""
