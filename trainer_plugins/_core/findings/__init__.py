"""Findings: their kinds, sites and edits, their text and their files."""
