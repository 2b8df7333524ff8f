"""The transformer, its heads, its sharding, and Hugging Face checkpoints."""
