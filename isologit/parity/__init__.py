"""The upstream reference, the gate, fault localisation and reports."""
