"""What is added to the core through `Feature`. A feature knows the core, and no other feature."""
