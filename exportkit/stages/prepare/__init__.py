"""A temporary inference view of the model: wrappers bypassed, shards gathered, eval mode, on the host."""
