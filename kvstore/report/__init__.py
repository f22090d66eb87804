"""Compare saved replays."""
