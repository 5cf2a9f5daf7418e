"""Files and Python objects to documents and pages."""
