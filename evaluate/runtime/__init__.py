"""What any command needs of its process and machine: ranks, device, files, progress, signals."""
