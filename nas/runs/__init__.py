"""Run folders: opening a finished one, writing or resuming a new one, and starting from one."""
