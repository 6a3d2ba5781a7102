"""Infrastructure that knows nothing about flows: errors, files, devices and processes."""
