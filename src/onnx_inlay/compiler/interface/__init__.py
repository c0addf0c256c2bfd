"""Give a model other edges than its source's: pictures, channels last, and integers."""
