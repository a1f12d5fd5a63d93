"""From a Python state to a tree and its tensors, and back."""
