"""The saved file, reloaded, against the eager model, on unseen inputs and on every device."""
