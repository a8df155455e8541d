"""The settings: what they are, and how they are read.

`settings` is the whole file as frozen pydantic models, with its larger sections in `events` and
`model`. `loading` builds it from YAML. The docstring under a setting is its entry in
docs/settings.md, which `make docs` writes.
"""
