"""A plan as text, as a page, or written onto the graph. Nothing is recomputed here."""
