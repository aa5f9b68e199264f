"""Forward operators and data fidelity terms."""
