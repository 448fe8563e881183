"""The rank runtime: `ftsup.init()`, and the agent that talks to the supervisor."""
