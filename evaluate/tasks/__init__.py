"""What a network learns. A task supplies batches, their losses and the scores."""

DOWNSTREAM = "classify", "span"  # the tasks that start from pretrained weights
