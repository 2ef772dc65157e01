"""Run folders: opening a finished one, and writing or resuming a new one."""
