"""Describes faults as findings, and logs and stores them.

The code that meets a fault finds its `Site` and words an `Explanation`. A `Ledger` makes a
`Finding` of the two and counts it in a `Report`, and a `Reporter` tells the user.
"""
