"""Small tools that every part uses: time, figures as text, background threads."""
