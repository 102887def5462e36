"""Questions about photos. docs/reference/images.md has the method and the results."""
