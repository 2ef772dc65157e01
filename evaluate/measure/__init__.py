"""Measurements of a network: perplexity, latency, memory and attention maps."""
