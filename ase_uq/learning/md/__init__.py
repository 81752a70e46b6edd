"""Learning during molecular dynamics."""
