"""The public functions, which check their arguments without PyTorch and then call `jobs`.

Those that train can be resumed, and run under torchrun. With `resume`, the run in `out` goes on, or
begins if there is none.
"""
