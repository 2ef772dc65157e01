"""Measurements of a network (perplexity, latency, memory, attention) and checks of a block."""
