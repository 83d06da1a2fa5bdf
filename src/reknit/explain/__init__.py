"""What happened and why: scans, span trees, contrasts, and the tools that a model may use."""
