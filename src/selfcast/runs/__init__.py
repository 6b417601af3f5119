"""What is stored: run folders, evaluation folders and forecasters."""
