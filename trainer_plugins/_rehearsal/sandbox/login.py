"""Refreshes the user's login to the Hub before a job starts, since the job may not.

A refresh sends a request and replaces the stored tokens. Inside the job the request would be
withheld, or the new tokens thrown away, which logs the user out if the Hub has rotated them.
"""

import functools
import importlib.util
import os
import subprocess
import sys


@functools.cache
def refresh_hub_login() -> None:
    """In another process, since the Hub's client reads its settings once, when it is imported."""
    if importlib.util.find_spec("huggingface_hub") is not None:
        # The client prints why it has failed, and a job that needs no login can still run.
        subprocess.run([sys.executable, "-m", __spec__.name], stdin=subprocess.DEVNULL, check=False)


if __name__ == "__main__":
    import huggingface_hub
    from huggingface_hub import constants

    has_a_login = os.path.exists(getattr(constants, "HF_STORED_TOKENS_PATH", ""))
    if has_a_login and not constants.HF_HUB_OFFLINE:
        huggingface_hub.get_token()
