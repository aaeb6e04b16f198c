"""What every other package may use: options, patching, findings, ranks, torch's private names."""
