"""Reading the user's data as checked batches, and sampling it in bounded memory."""
