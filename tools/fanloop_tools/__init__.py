"""Ready-made tools, MCP and the command line, built on the public names of fanloop."""
