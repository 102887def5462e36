"""Turns a chat into a prompt's tokens, and a reply's tokens into text, thinking and tool calls.

template.py          renders a chat with the model's Jinja template, and tokenizes it
detect_format.py     works out from that template how the model marks its thinking and its tool calls
output_format.py     describes those markers
grammar.py           constrains decoding to a JSON Schema, or to well-formed tool calls
grammar_rules.py     writes the grammar for that
detokenizer.py       turns a reply's tokens into text as they come, and applies stop strings
output_parser.py     divides that text into thinking, answer and tool calls
tool_call_parser.py  parses the tool calls once the reply has ended
vocabulary.py        holds the bytes of each token, and compares a draft model's with a target model's
"""
