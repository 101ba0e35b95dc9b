"""From options to a job that has been checked, and from that job to a model that can train."""
