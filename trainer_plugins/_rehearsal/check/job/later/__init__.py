"""Takes a short run to what the real one does after many steps.

`rewriting.py` adds hooks to the user's code as it loads. Through them `counting.py` learns how each
counter rises, and `prediction.py` tells when a comparison will turn. `targets.py` picks the nearest
turn, and `steering.py` skips the `Loop` ahead to it. `rounds.py`, `recurring.py` and
`recurrences.py` cover the numbers that do not rise evenly in every step. `items.py` reads a loop's
own items past a jump. `readers.py` finds the loop that reads a cut pass, and `feed.py` lets it jump
through that.
"""
