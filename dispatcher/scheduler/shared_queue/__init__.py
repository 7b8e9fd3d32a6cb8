"""What only a queue that others write to needs, such as Arvados's."""
