"""What a server is given to load."""
