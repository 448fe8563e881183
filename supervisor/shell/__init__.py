"""Carries out the core's instructions: processes, sockets, memory, files and the clock."""
