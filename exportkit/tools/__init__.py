"""What is built on the pipeline: bench, checkpoints, unpin, verify, and models and inputs by name."""
