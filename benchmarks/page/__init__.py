"""The chat page in Chromium. docs/reference/chat-page.md has the method and the results."""
