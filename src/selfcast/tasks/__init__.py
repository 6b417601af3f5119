"""Problems, prompts and rewards: no torch."""
