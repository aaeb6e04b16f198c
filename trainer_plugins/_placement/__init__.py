"""The plugin: its callback and collator, and the placing and repairing that they turn on."""
