"""Other projects' environments and servers, behind this one's protocol."""
