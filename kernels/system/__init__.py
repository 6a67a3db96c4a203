"""The runtime's own generated code: threads, CPU queries and limits."""
