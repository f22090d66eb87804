"""Check what makes this node slow or broken."""
