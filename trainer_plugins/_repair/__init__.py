"""Repairs of operations, collectives and modules. Knows torch only."""
