"""How good and how fast one network is: its data, tasks, training and measurements.

`runtime` holds what any command needs of its process, and `streams` is the one inference path.
The commands in `parsearch.nas` are the public way to all of this. Only `evaluate.data` has a public
interface of its own.
"""

__all__: list[str] = []
