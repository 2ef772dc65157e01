"""Attention: `dense` is the usual kind, and each other module is one variant."""
