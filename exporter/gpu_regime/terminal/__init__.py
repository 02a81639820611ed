"""Tables, progress bars and safe text for a terminal."""
