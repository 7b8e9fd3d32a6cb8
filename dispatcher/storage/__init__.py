"""Where data is kept: the places that hold inputs and outputs, uploaded files, and logs."""
