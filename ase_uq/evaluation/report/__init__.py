"""An evaluation as text, pictures and a page. These read records only."""
