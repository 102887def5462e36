"""The draft model of the chat page, which runs in the browser as WebAssembly.

pack.py turns a GGUF file into the one that the page downloads, and model.h defines that file. forward.c and matmul.c
are the forward pass. `make wasm` compiles them into app/page/drafter/forward.wasm, beside the JavaScript that
drives it.
"""
