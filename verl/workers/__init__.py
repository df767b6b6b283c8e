"""The models of a run, and everything that computes with them."""
