"""What the rest of the code may know about each cloud provider: its settings, regions and charges."""
