"""What the public modules for each framework are built from."""
