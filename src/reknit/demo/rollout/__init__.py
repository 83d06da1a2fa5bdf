"""`reknit demo --scenario rollout`: a cheaper model is proved, and a worse prompt is stopped."""
