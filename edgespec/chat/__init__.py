"""Between chats and tokens: chat templates, grammars, detokenization, and the parsing of thinking and tool calls."""
