"""The run folder, which keeps the settings, rounds and models of an active-learning run."""
