"""Scorers: each turns a trajectory into named reward terms."""
