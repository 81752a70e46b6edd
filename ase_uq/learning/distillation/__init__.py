"""A fast student of a slow model that was fitted to a few labels."""
