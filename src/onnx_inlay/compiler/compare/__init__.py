"""The right values, how far from them a result may be, and the status that follows."""
