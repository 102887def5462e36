"""GGUF models on llama.cpp: the decoder, its tokenizer, GPU placement, quantisation and our CPU kernel."""
