"""Background saves: their queue, their overlap with training, and what follows each."""
