"""The user's model as a plain module on one device, and its restoration."""
