"""Running a changed copy of a run, without repeating its writes."""
