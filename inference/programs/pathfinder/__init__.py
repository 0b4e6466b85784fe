"""The search behind Pathfinder, which also finds the starts of samplers and the mode."""
