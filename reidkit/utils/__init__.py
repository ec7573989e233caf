"""Plumbing that knows nothing of ReID: arrays, files and their formats, progress, the device and the processes."""
