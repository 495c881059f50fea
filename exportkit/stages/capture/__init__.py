"""torch.export on the view, once for each way through the model's Python code."""
