"""The pipeline's stages: prepare, capture, passes, lower, verify, commit."""
