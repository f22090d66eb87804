"""SGLang: `linker.KVStoreLinker`, and `storage.KVStoreStorage` for HiCache."""
