"""Turns a chat into a prompt's tokens, and a reply's tokens into text, thinking and tool calls.

template.py          turns a request's chat or text into tokens
renderer.py          runs the model's Jinja template, and sees that it leaves nothing out
sandbox.py           limits the work of one run of that template
layouts.py           rearranges a chat that the template does not take as it is
generic_tools.py     describes tools to a model whose template has no form of calls
detect_format.py     works out from the template how the model marks its thinking and its tool calls
output_format.py     describes those markers
grammar.py           constrains decoding to a JSON Schema, or to well-formed tool calls
grammar_rules.py     writes the grammar for that, from the small parts in lark.py
schemas.py           leaves out of a schema what no grammar can follow, or refuses it
expansion.py         counts what llguidance will make of a schema, against the request's budget (budget.py)
tagged_rules.py      writes the grammar of arguments that each have a tag
parameters.py        reads the types of such arguments from a tool's schema
detokenizer.py       turns a reply's tokens into text as they come, and applies stop strings
output_parser.py     divides that text into thinking, answer and tool calls
tool_call_parser.py  parses the tool calls once the reply has ended
harmony/             has the prompts, the parser and the grammar of gpt-oss, whose replies are series of messages
vocabulary.py        holds the bytes of each token, and compares a draft model's with a target model's
shared_work.py       lets the choices of one request share its tokens and its compiled grammar
deep_stack.py        runs native code that recurses deeply
"""
