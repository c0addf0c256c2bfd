"""Give each free size a bound, pad to it, and mask where padding could reach a real value."""
