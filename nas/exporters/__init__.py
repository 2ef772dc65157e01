"""Writes a run's model for another runtime, and checks it there before it is kept."""
