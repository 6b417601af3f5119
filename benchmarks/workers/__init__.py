"""Each runs one contender in a process of its own: it reads a job from a JSON file, and writes its result over it."""
