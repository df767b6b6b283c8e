"""Datasets, tokenizers, rewards and what a run writes to disk."""
