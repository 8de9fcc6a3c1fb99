"""The work of each command. Nothing here prints."""
