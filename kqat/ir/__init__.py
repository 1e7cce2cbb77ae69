"""The intermediate representation: nodes, saved programs, and one record for each operator."""
