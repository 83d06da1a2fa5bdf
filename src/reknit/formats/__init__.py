"""The providers' wire formats, and what calls cost. No I/O."""
