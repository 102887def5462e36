"""OpenAI's HTTP API: chat completions, text completions and the list of models."""
