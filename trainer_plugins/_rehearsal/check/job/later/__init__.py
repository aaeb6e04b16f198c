"""Takes a short run to what the real one does after many steps.

`rewriting.py` adds hooks to the user's code as it loads. Through them `steering.py` learns how each
counter rises, and `prediction.py` tells it when a comparison will turn. The `Loop` then skips ahead
to that iteration. `rounds.py` and `recurring.py` cover the counts that do not rise in every step.
`readers.py` finds the loop that reads a cut pass, and `feed.py` lets it jump through that.
"""
