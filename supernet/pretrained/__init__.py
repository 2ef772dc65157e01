"""Hugging Face models as networks, for pruning. Each sublayer is a slot.

Start with `network.py`, which runs a model's sublayers as `blocks.py`, and `supernet.py`, in which
a slot may also hold a narrower version of its sublayer, or nothing.

`families` names each supported model's parts, `hub` finds its files and `loading` loads it.
`refitting` makes a narrowed model by `least_squares`, weighted by a task's `sensitivity`, and
`saving` writes it. If no stock class holds what is left, the folder gets `modeling_pruned`.
`windowed` makes a model with sliding windows, which runs here by the kernel in `sliding`.
"""
