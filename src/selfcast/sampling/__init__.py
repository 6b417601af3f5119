"""The Sampler protocol, the embedded sampler and vLLM."""
