"""What caused an incident."""
