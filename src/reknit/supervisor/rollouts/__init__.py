"""Try a change on some sessions, and keep it only if it is shown to be no worse."""
