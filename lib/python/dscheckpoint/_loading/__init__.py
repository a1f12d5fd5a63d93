"""Reading a checkpoint in parts, and what a load has to rebuild or adjust."""
