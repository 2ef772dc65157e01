"""The public functions, one in each file: first its checks, then its work.

Those that train can be resumed, and run under torchrun. With `resume`, the run in `out` goes on, or
begins if there is none.
"""
