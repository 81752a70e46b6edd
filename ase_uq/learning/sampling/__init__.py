"""Who proposes structures to label."""
