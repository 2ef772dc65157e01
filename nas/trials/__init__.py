"""Trials: the separate trainings of successive halving or of `compare`, run in parallel."""
