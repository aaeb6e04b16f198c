"""Keeps a job that is only being tried from changing this machine, or sending anything.

`start.py` raises the best guard that `kernel/` can give, and `inside.py` adds what Python must do
in each process. `effects.py` tells the user what was thrown away or withheld.
"""
