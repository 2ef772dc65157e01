"""How a supernet is trained, and an architecture chosen with it.

`phases` is the training schedule, `single_path` and `gumbel` are the two methods that it can run,
and `halving` makes the final choice among the best paths.
"""
