"""Labels and numbers for texts: `task` fine-tunes, and `pretrained` runs Hugging Face models."""
