"""Passage retrieval: an on-disk index, its HTTP server and an async client. It needs no other part of Search-R1."""
