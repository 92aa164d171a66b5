"""What the workflows return: the frames, how they read, and how they are stored."""
