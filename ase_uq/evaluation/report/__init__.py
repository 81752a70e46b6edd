"""Presenting an evaluation as tables, a verdict, plots and an HTML page. No model is run here."""
