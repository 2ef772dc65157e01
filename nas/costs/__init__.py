"""What architectures cost, and which of them a budget allows."""
