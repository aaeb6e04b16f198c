"""Puts the plugin on a script that is not edited, for `trainer-plugins run` and `sft`."""
