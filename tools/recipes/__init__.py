"""Runs `check` on the frameworks that people train with, as each one's manual launches it."""
