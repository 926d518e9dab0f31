"""What every part builds on: errors, the interfaces, the registry, and the names of devices."""
