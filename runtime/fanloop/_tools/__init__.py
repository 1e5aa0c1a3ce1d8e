"""What a tool is: its definition, its signature, and what it gets to know of a call."""
