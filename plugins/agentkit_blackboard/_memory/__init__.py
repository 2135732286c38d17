"""What an orchestrator learns: episodes, facts and procedures."""
