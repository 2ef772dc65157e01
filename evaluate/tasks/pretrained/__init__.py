"""The tasks of Hugging Face encoders that are trained already. `data` needs no PyTorch."""
