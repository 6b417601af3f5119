"""Tools and environments: describing them to the model, reading its calls, and running them."""
