"""The runtimes that can run a draft model on a device: llama.cpp, llama-server, ONNX Runtime and QNN.

To add a kind of draft model:

1. Write a module here with `load(name, context, threads, loras) -> Backend`. If the runtime can implement
   `models.decoder.Decoder`, wrap it in `DecoderDrafter`, which manages the tree and the KV cache; see `llamacpp.py`.
   Otherwise implement `core.interfaces.Drafter` directly; see `llama_server.py`.
2. Add it to `KINDS` in `kinds.py`. `--drafter PREFIX:NAME` then loads it, and `--help`, `pull` and `doctor` know it.

`aihub.py` is not a runtime. It profiles the QNN graphs on a phone in Qualcomm's cloud.
"""
