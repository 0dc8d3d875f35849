"""`inferd plugins` lists, checks and scaffolds plugins."""
