"""The right values, and how far from them a result may be. Nothing here changes a recipe."""
