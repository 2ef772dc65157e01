"""Hugging Face models as supernets, for pruning: each sublayer is a slot that may be left empty.

`families` names each supported model's parts, `hub` finds its files and `loading` loads it.
`supernet` runs any subset of its sublayers, and `saving` writes the pruned model. If the model's
own class cannot hold what is left, the folder gets a copy of `modeling_pruned`.
"""
