"""From a file, a folder, the hub or a benchmark's name to checked problems."""
