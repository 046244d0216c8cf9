"""A language model's head and its cross-entropy, as one operator."""
