"""Image GPT: `data` reads images, `task` models their pixels, and `probe` reads its layers."""
