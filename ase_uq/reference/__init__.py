"""The reference calculations and their labels. Nothing here knows of a learner."""
