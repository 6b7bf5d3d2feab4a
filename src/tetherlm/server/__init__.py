"""An OpenAI-style chat endpoint, over a sampler that it is given."""
