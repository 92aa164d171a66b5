"""Case files and their formats, and the other tables that users bring."""
