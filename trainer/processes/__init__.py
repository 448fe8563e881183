"""The programs that the supervisor starts: ranks, the fork server, the store, the writer."""
