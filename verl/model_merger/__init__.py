"""Any kind of checkpoint to one plain Hugging Face folder."""
