"""Tables of estimates, and their text for the page and for LaTeX."""
