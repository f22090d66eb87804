"""Translation to the interfaces of SGLang and vLLM. The modules here serve both."""
