"""Where the kernel gives no throw-away view of the files, Python diverts its own writes."""
