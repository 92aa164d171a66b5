"""What the user writes: the experiment file, prompts, functions and saved dimensions."""
