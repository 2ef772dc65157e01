"""The one config: its schema, and how presets, files and overrides make it."""
