"""Lower tiers, which keep pages that DRAM cannot, and fill the arena again."""
