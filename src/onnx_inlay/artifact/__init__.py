"""What is stored: the manifest, the plan, and the files that hold them."""
