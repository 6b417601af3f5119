"""vLLM as a sampler, in process or as a server."""
