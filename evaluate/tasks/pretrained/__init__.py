"""What all tasks of Hugging Face encoders share. Unlike the others, they need transformers."""
