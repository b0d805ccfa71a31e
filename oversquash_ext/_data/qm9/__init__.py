"""Reads QM9's molecules, in Brockschmidt's format."""
