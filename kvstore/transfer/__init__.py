"""Moves pages between the arena and an engine's buffers."""
