"""Ends containers whose work an earlier success has already done."""
