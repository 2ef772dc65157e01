"""The public functions. None of these modules loads PyTorch; see `jobs`."""
