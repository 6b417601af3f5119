"""The Sampler protocol and the embedded sampler."""
