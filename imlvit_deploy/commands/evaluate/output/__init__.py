"""The forms in which evaluations are given: tables, JSON, CSV and a page."""
