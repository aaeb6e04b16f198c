"""`trainer-plugins run` and `sft`: the plugin on a script that is not edited."""
