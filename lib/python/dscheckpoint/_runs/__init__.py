"""The Manager of a run, and the schedule of its saves."""
