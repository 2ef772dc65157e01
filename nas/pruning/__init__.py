"""Choosing the sizes of a pretrained model's sublayers.

A slot is one sublayer: a mixer in the even slots, feed-forward in the odd ones. A choice says how
many units of each stay. Its damage is how much worse it predicts than the whole model.

`calibration`, `size_spaces` and `narrowing` are the method `narrow`. `budget`, `gates`, `surrogate`
and `heuristics` are those that keep or remove whole sublayers. The rest serves both.
"""
