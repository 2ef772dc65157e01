"""What a network learns. A task owns its data, its loss and its metrics; `registry` lists all."""
