"""How a supernet is trained, and an architecture chosen with it.

`searcher` trains one supernet on the schedule of `phases`, by `single_path` or `gumbel`. `racing`
makes the final choice among the best paths, by `halving`. `rivals` are what `compare` adds.
"""
