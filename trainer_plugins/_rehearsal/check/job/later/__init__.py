"""Takes a short run to what the real one does after many steps."""
