"""Record your own agents' traffic as traces."""
