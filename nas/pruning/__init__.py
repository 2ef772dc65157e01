"""Choosing which sublayers of a pretrained model to remove.

A slot is one sublayer: attention in the even slots, feed-forward in the odd ones. A choice says
which slots are kept. Its damage is how much worse it predicts than the whole model.
"""
