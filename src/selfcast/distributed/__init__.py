"""Many processes as one: who does what, and how they start and stop."""
