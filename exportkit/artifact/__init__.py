"""The exported files, their manifest, and the object that runs them."""
