"""The episode loop."""
