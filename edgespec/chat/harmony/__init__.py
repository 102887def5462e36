"""Harmony, the chat format of gpt-oss.

Other families write one text, with markers round its thinking and its calls. A harmony reply is a series of messages,
each with a header that says what the message is. The prompt ends with the first `<|start|>assistant`:

    <|start|>assistant<|channel|>analysis<|message|>THINKING<|end|>
    <|start|>assistant<|channel|>commentary<|message|>A PREAMBLE, WHICH IS FOR THE USER<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>

In place of the call, the last message may be `<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>`. The
recipient, `to=...`, may also come before the channel. `<|call|>` and `<|return|>` are end tokens, so a reply has one
call at most. `<|end|>` ends only a message.

Each marker is one token. The same characters in ordinary tokens are text, in a prompt and in a reply alike.

headers.py    reads a message's header, and finds where in a message the prompt ends
tokenizer.py  recognises a harmony model, and keeps text from being tokenized as a marker
prompt.py     fits a request to what gpt-oss's template can print
parser.py     divides a reply into thinking, answer and call
rules.py      writes the grammar of the messages
"""
