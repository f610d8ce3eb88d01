"""PhysicalAI-Autonomous-Vehicles, with the PAI-Foundation4D labels."""
