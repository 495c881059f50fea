"""`bench` and `backend="auto"`: one capture, exported every way, checked and timed."""
