"""These small environments each isolate one failure of RL, so that a study can test its remedy."""
