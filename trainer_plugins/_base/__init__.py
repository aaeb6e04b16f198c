"""Options, YAML, patching, frames and ranks: what every other layer may use."""
