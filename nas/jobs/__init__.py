"""The work behind the commands.

A command checks its arguments first and imports its job after that, so that a mistake is answered
before PyTorch has loaded.
"""
