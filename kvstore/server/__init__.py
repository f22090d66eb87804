"""The daemon. It decides, and never imports torch or touches a GPU."""
