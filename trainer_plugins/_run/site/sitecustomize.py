"""Python runs this at start-up in each process under a command, since it is first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_hidden_one() -> None:
    """This file hides any other sitecustomize, such as a distribution's or a coverage tool's."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _join_the_job() -> None:
    if importlib.util.find_spec("trainer_plugins") is not None:
        from trainer_plugins._run.inherited import join

        join()
    elif importlib.util.find_spec("torch") is not None:  # it would train for real, and unseen
        print(f"trainer-plugins: install the package for {sys.executable} too", file=sys.stderr)
        os._exit(2)


_run_the_hidden_one()
_join_the_job()
