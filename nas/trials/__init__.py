"""The trainings of a race or a comparison, side by side."""
