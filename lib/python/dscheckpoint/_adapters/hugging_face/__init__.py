"""What the adapters for transformers.Trainer and Accelerate share."""
