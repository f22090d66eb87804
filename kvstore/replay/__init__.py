"""The replayer: traces, the scenario that plays them, the modelled engine, and the results."""
