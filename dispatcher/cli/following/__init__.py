"""Following containers to their ends, and telling how they went."""
