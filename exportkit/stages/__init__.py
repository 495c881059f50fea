"""The pipeline's stages: prepare, capture, passes, precision, lower, verify."""
