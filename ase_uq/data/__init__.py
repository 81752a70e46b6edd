"""Reading, checking, splitting and writing labelled structures."""
