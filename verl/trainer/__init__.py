"""Entry points for training."""
