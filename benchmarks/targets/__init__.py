"""What hybrid targets, multi-token-prediction heads and LoRA adapters cost and gain."""
