"""Pages built from a few kinds of block, and their HTML, Markdown and terminal forms."""
