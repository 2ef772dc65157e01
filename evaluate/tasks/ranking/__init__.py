"""Queries and their passages, for embedders and rerankers."""
