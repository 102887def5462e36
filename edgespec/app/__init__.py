"""The app backend: OpenAI's HTTP interface and a chat page, in front of one client."""
