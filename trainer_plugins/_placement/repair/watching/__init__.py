"""Shows torch's calls to the repairer, and steps aside where that is safe."""
