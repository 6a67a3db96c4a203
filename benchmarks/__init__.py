"""Workloads, peers, timing and reports behind `jitgen bench`."""
