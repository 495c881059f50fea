"""A simulated GPU, on which files that run on torch show whether they follow their device."""
