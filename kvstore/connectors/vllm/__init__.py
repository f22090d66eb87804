"""vLLM: `connector.KVStoreConnector`."""
