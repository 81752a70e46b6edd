"""Small cells from a large structure: what stays whole, the box, and the cut itself."""
