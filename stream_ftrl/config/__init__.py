"""Settings: one module for each part of the YAML file."""
