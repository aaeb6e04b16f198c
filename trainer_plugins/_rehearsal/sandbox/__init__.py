"""Keeps a job that is only being tried from changing this machine, or sending anything."""
