"""Hugging Face models as supernets, for pruning: each sublayer is a slot that may narrow or go.

`families` names each supported model's parts, `hub` finds its files and `loading` loads it.
`supernet` runs any subset of its sublayers, and `nested` any of their `sizes`. `refitting` makes
the narrowed model by `least_squares`, weighted by a task's `sensitivity`, and `saving` writes it.
If the model's own class cannot hold what is left, the folder gets a copy of `modeling_pruned`.
"""
