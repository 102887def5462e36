"""What the daemon and the app share as asyncio services: the task of a reply, the stop signals and the log."""
