"""Teach a language model when to search, what to search for and when to answer."""
