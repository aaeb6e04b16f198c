"""The engine of `check`: runs a job on the simulator and collects its faults."""
