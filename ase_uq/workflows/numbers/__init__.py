"""What the workflows for publishable numbers share: their results, their files and their plots."""
