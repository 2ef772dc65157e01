"""Hugging Face models as supernets: each sublayer is a slot, which may be left empty."""
