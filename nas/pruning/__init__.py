"""Choosing the sublayers of a pretrained model that can go."""
