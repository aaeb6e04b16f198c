"""What the kernel enforces, for programs in any language."""
