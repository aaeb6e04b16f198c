"""Repairs of operations, collectives and modules. It knows of no trainer."""
