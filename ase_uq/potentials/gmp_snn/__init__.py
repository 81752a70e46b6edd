"""The built-in potential, and its variants with a deviation of their own."""
