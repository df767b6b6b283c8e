"""How prompts, actions and observations are spelt."""
