"""Choosing the sizes of a pretrained model's sublayers. Start with `steps.py`.

A choice is a path of a `PretrainedSupernet`. Its damage is how much worse it predicts than the
whole model.

`calibration`, `size_spaces` and `narrowing` are the method `narrow`. `budget`, `gates`, `surrogate`
and `heuristics` are those that keep or remove whole sublayers. `sliding` chooses the layers that
keep full attention. The rest serves all.
"""

from ...evaluate.runtime.extras import require_installed

require_installed("transformers", "prune", "Pruning, and a pruned model,")
