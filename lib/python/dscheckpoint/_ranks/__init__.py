"""Groups of ranks, and the stores through which they talk."""
