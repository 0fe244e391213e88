"""Result types, with their text, HTML and plots."""
