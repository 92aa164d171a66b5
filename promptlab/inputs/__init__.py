"""What the user supplies: files, cases, prompts, dimensions and the experiment."""
